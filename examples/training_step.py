"""The time and peak memory of a forward and its backward. Usage: python examples/training_step.py"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from runner import benchmark

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens, width, vocabulary = (4096, 256, 16000) if device == "cuda" else (256, 16, 500)


def losses(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """Each token's cross-entropy. All the logits are kept for the backward."""
    return F.cross_entropy(hidden @ head.T, labels, reduction="none")


def chunked(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """The same, an eighth of the tokens at a time. The backward computes their logits again."""
    chunks = zip(hidden.chunk(8), labels.chunk(8), strict=True)
    return torch.cat([checkpoint(losses, rows, head, targets, use_reentrant=False) for rows, targets in chunks])


hidden = torch.randn(tokens, width, device=device)
head = torch.randn(vocabulary, width, device=device) / width**0.5
labels = torch.randint(vocabulary, (tokens,), device=device)

result = benchmark(chunked, hidden, head, labels, reference=losses, mode="fwdbwd", budget_s=0.2)
print(result)
print(f"Chunking saves {result['saved_mib']:.1f} MiB of {result['saved_mib'] + result['peak_mib']:.1f}.")
