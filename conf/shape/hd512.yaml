batch: 2
heads: 8
kv_heads: 1
q_len: 1024
kv_len: 1024
head_dim: 512
