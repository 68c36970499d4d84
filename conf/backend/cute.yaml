# Our kernels for Hopper in CuTe DSL.
requires: [cutlass, tvm_ffi]
install: pip install 'nvidia-cutlass-dsl[cu13]==4.5.3' apache-tvm-ffi==0.1.9
devices: [cuda]
min_sm: 90
max_sm: 90
dtypes: [bf16, fp16]
compile_ahead: true
