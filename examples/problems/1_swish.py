"""A problem in KernelBench's format, with no weights."""

import torch
from torch import Tensor, nn

rows, columns = 512, 1024


class Model(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x / (1 + torch.exp(-x))


def get_inputs() -> list[Tensor]:
    return [torch.randn(rows, columns)]


def get_init_inputs() -> list[int]:
    return []
