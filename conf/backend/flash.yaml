# PyTorch's SDPA, held to its FlashAttention-2 kernel.
devices: [cuda]
min_sm: 80
dtypes: [bf16, fp16]
