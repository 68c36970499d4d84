# Gemma 2 9B's heads of 256, on two prompts of 4,096 tokens.
batch: 2
heads: 16
kv_heads: 8
q_len: 4096
kv_len: 4096
head_dim: 256
