# Llama 3 8B decoding one token for each of 32 sequences.
batch: 32
heads: 32
kv_heads: 8
q_len: 1
kv_len: 4096
head_dim: 128
