batch: 128
heads: 64
groups: 1
state_dim: 128
value_dim: 64
rank: 4
rotary_divisor: 2
