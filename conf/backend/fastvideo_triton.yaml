knobs: {engine: triton}
requires: [fastvideo_kernel]
install: pip install fastvideo-kernel==0.3.1
devices: [cuda]
min_sm: 80
dtypes: [bf16]
compile_ahead: true  # its set-up makes it tune again, alone on the GPU
