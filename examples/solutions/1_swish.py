"""One kernel in place of four."""

from torch import Tensor, nn


class ModelNew(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.silu(x)
