batch: 2
heads: 16
kv_heads: 1
q_len: 4096
kv_len: 4096
head_dim: 512
