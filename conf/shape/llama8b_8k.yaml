# Llama 3 8B on two prompts of 8,192 tokens.
batch: 2
heads: 32
kv_heads: 8
q_len: 8192
kv_len: 8192
head_dim: 128
