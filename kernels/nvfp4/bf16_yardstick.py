"""The same product for plain bf16 cuBLAS: its operands are decoded beforehand, outside the timing."""

from typing import Any

import torch

from runner.references.nvfp4 import decode


def decoded(values: dict[str, Any]) -> dict[str, Any]:
    x, weight = (decode(values[f"{side}_codes"], values[f"{side}_scales"], torch.bfloat16) for side in "xw")
    return {"x": x, "weight": weight, "alpha": values["alpha"]}
