# FastVideo's CUDA kernels. Each is built for one chip.
requires: [fastvideo_kernel]
install: pip install fastvideo-kernel==0.3.1
devices: [cuda]
min_sm: 90
max_sm: 90
dtypes: [bf16]
compile_ahead: true
