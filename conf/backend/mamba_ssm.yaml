requires: [mamba_ssm, tilelang, einops]
install: MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE pip install --no-build-isolation mamba-ssm==2.3.2.post1
devices: [cuda]
min_sm: 80
compile_ahead: true  # its set-up makes it tune again, alone on the GPU
