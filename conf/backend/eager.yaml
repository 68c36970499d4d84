# The plain PyTorch formula. It runs wherever torch does.
