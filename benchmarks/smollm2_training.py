"""Fine-tune SmolLM2-135M on our attention and on two of PyTorch's kernels, and compare the three runs' losses.

python benchmarks/smollm2_training.py [--random-weights]

Each run starts from the same fp32 weights, computes in bf16 under autocast, and reads the same batches. The text is
Python's language reference, which comes with Python. With random weights, its bytes are the tokens.
"""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from smollm2 import NAME, load
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner import ops

STEPS, BATCH, LENGTH = 50, 4, 2048
KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def draw_batches(random_weights: bool) -> Tensor:
    text = "\n".join(topics.values())
    tokens = list(text.encode()) if random_weights else transformers.AutoTokenizer.from_pretrained(NAME).encode(text)
    windows = torch.tensor(tokens).unfold(0, LENGTH, 1)
    return windows[torch.randint(len(windows), (STEPS, BATCH))]


def train(start: Any, implementation: str, batches: Tensor) -> tuple[Tensor, float]:
    """Each step's loss, and the tokens a second of the median step."""
    model = copy.deepcopy(start).train()
    model.set_attn_implementation(implementation)
    optimiser, losses, seconds = torch.optim.AdamW(model.parameters(), lr=5e-5), [], []
    for tokens in batches:
        started = time.perf_counter()
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    return torch.tensor(losses), batches[0].numel() / statistics.median(seconds)


def main(random_weights: bool, device: str = "cuda") -> None:
    start, _ = load(random_weights, device)
    batches, runs = draw_batches(random_weights).to(device), {}
    for name, kernel in KERNELS.items():
        with sdpa_kernel(kernel):
            runs[name] = train(start, "sdpa", batches)
    runs["ours"] = train(start, ops.register_with_transformers(), batches)
    for name, (losses, rate) in runs.items():
        gaps = (losses - runs["flash"][0]).abs()
        print(
            f"{name}: loss from {losses[0]:.4f} to {losses[-1]:.4f}; from flash's by {gaps.mean():.5f} on average "
            f"and {gaps.max():.5f} at most; {rate:,.0f} tokens a second"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fine-tune SmolLM2-135M on our attention and on SDPA.")
    parser.add_argument("--random-weights", action="store_true", help="build it from its sizes, with no download")
    main(parser.parse_args().random_weights)
