"""A problem in KernelBench's format, with weights."""

import torch
from torch import Tensor, nn

rows = 512
in_features = 128
out_features = 4 * in_features


class Model(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x).sum(-1)


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, in_features)]


def get_init_inputs() -> list[int]:
    return [in_features, out_features]
