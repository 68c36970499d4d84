# An eighth of DeepSeek-V3's heads in prefill. Its values are narrower than its keys: add kernel.value_dim=128.
batch: 1
heads: 16
kv_heads: 16
q_len: 8192
kv_len: 8192
head_dim: 192
