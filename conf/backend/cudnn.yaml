# PyTorch's SDPA, held to cuDNN.
devices: [cuda]
min_sm: 80
dtypes: [bf16, fp16]
compile_ahead: true
