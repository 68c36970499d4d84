# Narrow heads, each with keys of its own.
batch: 4
heads: 32
kv_heads: 32
q_len: 4096
kv_len: 4096
head_dim: 64
