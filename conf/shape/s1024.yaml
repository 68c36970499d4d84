batch: 1
seq_len: 1024
heads: 8
groups: 1
state_dim: 128
value_dim: 64
rank: 4
rotary_divisor: 2
