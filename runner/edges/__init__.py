"""`python -m runner check`: one backend over the shapes, options and values at which kernels tend to fail."""
