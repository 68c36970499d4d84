# PyTorch's FlexAttention, compiled.
requires: [triton, torch._inductor.compile_fx]
devices: [cuda]
min_sm: 80
compile_ahead: true
