# Llama 3 8B decoding one token of one long sequence.
batch: 1
heads: 32
kv_heads: 8
q_len: 1
kv_len: 32768
head_dim: 128
