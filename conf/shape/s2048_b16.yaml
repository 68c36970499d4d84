batch: 16
seq_len: 2048
heads: 32
groups: 1
state_dim: 128
value_dim: 64
rank: 4
rotary_divisor: 2
