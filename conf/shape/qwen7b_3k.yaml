# Qwen2.5 7B on three prompts, of a length that no tile divides.
batch: 3
heads: 28
kv_heads: 4
q_len: 3000
kv_len: 3000
head_dim: 128
