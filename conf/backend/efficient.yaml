# PyTorch's SDPA, held to its memory-efficient kernel.
devices: [cuda]
