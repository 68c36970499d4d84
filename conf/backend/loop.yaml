# The plain formula in PyTorch, one slice at a time.
