# PyTorch's SDPA, held to its fused CPU kernel.
devices: [cpu]
