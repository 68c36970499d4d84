# Llama 3 8B on 16 sequences of 2,048 tokens, or with kernel.lengths=packed, of that mean length.
batch: 16
heads: 32
kv_heads: 8
q_len: 2048
kv_len: 2048
head_dim: 128
