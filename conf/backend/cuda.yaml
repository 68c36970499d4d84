# Our CUDA C++ kernels for Hopper, compiled by NVRTC.
requires: [cuda.bindings]
install: pip install cuda-bindings
devices: [cuda]
min_sm: 90
max_sm: 90
compile_ahead: true
