# PyTorch's FlexAttention, compiled.
devices: [cuda]
min_sm: 80
