# What a quantised linear is measured against: the same product in plain bf16. Its operands are widened untimed.
_target_: runner.references.nvfp4.scaled_product
devices: [cuda]
