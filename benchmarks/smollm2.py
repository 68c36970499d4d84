"""SmolLM2-135M in bf16 on our attention and on PyTorch's: how far its logits are from fp32's, and its tokens a second.

python benchmarks/smollm2.py [--model NAME_OR_FOLDER | --random-weights]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from runner import ops

NAME = "HuggingFaceTB/SmolLM2-135M"
SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3}


def load(random_weights: bool, device: str, source: str = NAME) -> tuple[Any, dict[str, Any]]:
    """The model in fp32 with eager attention, and in bf16 with each of the two."""
    torch.manual_seed(0)
    with torch.device(device):
        if random_weights:
            config = transformers.LlamaConfig(**SIZES, **HEADS, max_position_embeddings=8192, tie_word_embeddings=True)
            true = transformers.AutoModelForCausalLM.from_config(config).eval()
        else:
            true = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    true.set_attn_implementation("eager")
    models = {name: copy.deepcopy(true) for name in ("sdpa", ops.register_with_transformers())}
    for name, model in models.items():
        model.set_attn_implementation(name)
        for weight in model.parameters():  # the rotary frequencies stay in fp32
            weight.data = weight.data.bfloat16()
    return true, models


def logits(model: Any, tokens: Tensor, mask: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Of a padded prompt's real tokens, and of the last `steps` tokens, each computed from the cache."""
    prompt = tokens.shape[1] - steps
    positions, cache, pieces = (mask.cumsum(1) - 1).clamp(min=0), None, []
    for start, end in [(0, prompt), *((step, step + 1) for step in range(prompt, prompt + steps))]:
        result = model(tokens[:, start:end], mask[:, :end], positions[:, start:end], cache)
        cache = result.past_key_values
        pieces.append(result.logits.float())
    return pieces[0][mask[:, :prompt]], torch.cat(pieces[1:], 1)


def print_errors(true: Any, models: dict[str, Any], tokens: Tensor, mask: Tensor, steps: int) -> None:
    exact = logits(true, tokens, mask, steps)
    for name, model in models.items():
        padded, cached = (
            (x - y).norm() / y.norm() for x, y in zip(logits(model, tokens, mask, steps), exact, strict=True)
        )
        print(
            f"{name}: relative error of the logits {padded:.5f} in a padded batch, {cached:.5f} from a cache",
            flush=True,
        )


def print_rates(what: str, models: dict[str, Any], count: int, call: Callable[[Any], Any]) -> None:
    """The models take turns. The first round warms up, and the median of the others counts."""
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(4):
        for name, model in models.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            call(model)
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - started)
    rates = (f"{name} {count / statistics.median(x[1:]):,.0f}" for name, x in seconds.items())
    print(f"{what}, tokens a second: {', '.join(rates)}", flush=True)


def padded_batch(batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Random tokens, with up to half of each row padded on the left."""
    padding = torch.arange(batch, device="cuda")[:, None] * length // (2 * batch)
    return torch.randint(SIZES["vocab_size"], (batch, length), device="cuda"), torch.arange(
        length, device="cuda"
    ) >= padding


@torch.no_grad()
def main(random_weights: bool, steps: int = 16, source: str = NAME) -> None:
    true, models = load(random_weights, "cuda", source)
    print_errors(true, models, *padded_batch(4, 300), steps=4)
    tokens, mask = padded_batch(8, 4096)
    print_rates("8 prompts of 4,096", models, tokens.numel(), lambda model: model(tokens, logits_to_keep=1))
    print_rates("the same, padded", models, int(mask.sum()), lambda model: model(tokens, mask, logits_to_keep=1))
    tokens, mask = padded_batch(8, 512)
    lengths = {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False, "pad_token_id": 0}
    print_rates(
        f"generating {steps} after 8 padded prompts of 512",
        models,
        8 * steps,
        lambda model: model.generate(tokens, attention_mask=mask.long(), **lengths),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare our attention with SDPA inside SmolLM2-135M.")
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--model", default=NAME, help="a checkpoint of that model, by its name or its folder")
    weights.add_argument("--random-weights", action="store_true", help="build it from its sizes, with no download")
    arguments = parser.parse_args()
    main(arguments.random_weights, source=arguments.model)
