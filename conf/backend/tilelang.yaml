# Our TileLang kernels for Hopper. TileLang compiles with nvcc.
requires: [tilelang]
install: pip install tilelang==0.1.8 apache-tvm-ffi==0.1.9
devices: [cuda]
min_sm: 90
max_sm: 90
compile_ahead: true
