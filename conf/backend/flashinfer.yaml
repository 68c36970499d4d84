requires: [flashinfer]
install: pip install flashinfer-python==0.6.17 'nvidia-cutlass-dsl[cu13]==4.5.3'
devices: [cuda]
min_sm: 80
dtypes: [bf16, fp16]
compile_ahead: true
