batch: 8
heads: 64
kv_heads: 1
q_len: 1
kv_len: 8192
head_dim: 128
