# FlashAttention-4.
requires: [flash_attn.cute, cutlass]
install: pip install flash-attn-4==4.0.0b19 quack-kernels==0.5.0 'nvidia-cutlass-dsl[cu13]==4.5.3'
devices: [cuda]
min_sm: 90
max_sm: 110  # release b19 does not compile for sm_120
dtypes: [bf16, fp16]
environ:
  FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED: "1"  # keep compiled kernels between cases
compile_ahead: true
