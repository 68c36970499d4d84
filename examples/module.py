"""Check a module, and the gradients of its weights, against a plain one. Usage: python examples/module.py"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner import benchmark

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, width = (8192, 1024) if device == "cuda" else (64, 96)


class NormedProjection(nn.Module):
    """RMS normalisation and a projection, with the normalisation's gain folded into the matrix."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(width))
        self.matrix = nn.Parameter(torch.empty(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(F.rms_norm(x, x.shape[-1:], eps=1e-6), self.matrix * self.gain)


# The weights have other names here, so they are loaded into NormedProjection in order.
plain = nn.Sequential(nn.RMSNorm(width, eps=1e-6), nn.Linear(width, width, bias=False))

x = torch.randn(tokens, width, device=device)
result = benchmark(NormedProjection(width), x, reference=plain, mode="bwd", budget_s=0.2)
print(result)
print("Checked:", ", ".join(result["outputs"]))
