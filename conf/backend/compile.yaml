# torch.compile of the function that a kernel names in knobs.formula.
_target_: runner.kernels.common.compiled.compiled
devices: [cuda]
