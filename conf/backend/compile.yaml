# torch.compile of the function that a kernel names in knobs.formula.
_target_: runner.kernels.common.compiled.compiled
knobs: {max_autotune: null}
requires: [triton, torch._inductor.compile_fx]
devices: [cuda]
compile_ahead: true  # its set-up makes it tune again, alone on the GPU
