# Many short sequences, with keys of its own for each head.
batch: 32
heads: 16
kv_heads: 16
q_len: 512
kv_len: 512
head_dim: 128
