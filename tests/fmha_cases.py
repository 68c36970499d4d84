"""Awkward attention problems, under the runner's pass rule. As a script, it runs our kernel on them on the CPU."""

import torch
from harness import trial

from runner.measure.spec import Recipe
from runner.references import fmha

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CAUSAL, RAW = {"causal": True}, {"normalize": False}
# (batch, heads, kv_heads, q_len, kv_len, head_dim), dtype, options, recipe
CASES = [
    ((2, 4, 2, 77, 203, 64), BF16, {}, Recipe()),
    ((1, 2, 2, 130, 300, 128), FP16, CAUSAL, Recipe()),
    ((1, 2, 1, 200, 70, 64), FP16, CAUSAL, Recipe()),  # the first rows have no keys
    ((1, 2, 1, 200, 70, 128), BF16, CAUSAL | RAW, Recipe()),
    ((2, 8, 1, 1, 517, 128), BF16, CAUSAL, Recipe()),
    ((1, 1, 1, 1, 1, 64), FP16, RAW, Recipe()),
    ((1, 2, 1, 65, 129, 256), BF16, RAW, Recipe()),
    ((1, 2, 1, 70, 97, 512), BF16, CAUSAL, Recipe()),
    ((1, 2, 1, 9, 97, 512), FP16, {}, Recipe()),
    ((1, 2, 2, 90, 140, 96), FP16, {}, Recipe(scale=8)),
    ((1, 2, 1, 33, 50, 320), FP16, {}, Recipe()),
    ((1, 2, 1, 33, 50, 67), FP16, CAUSAL, Recipe()),  # rows that TMA cannot address
    ((2, 4, 2, 70, 150, 128), BF16, {}, Recipe(layout="padded")),
    ((2, 2, 1, 40, 70, 64), FP16, CAUSAL, Recipe(layout="interleaved")),
    ((1, 2, 1, 40, 70, 64), FP32, CAUSAL, Recipe()),
    ((1, 1, 1, 20, 40, 512), FP32, RAW, Recipe()),
]


def check(function, case, device):
    sizes, dtype, options, recipe = case
    operator = {"options": options, "optional_outputs": ["lse"]}
    record = trial(
        function,
        lambda: fmha.inputs(*sizes, dtype, device),
        fmha.reference,
        device,
        operator=operator,
        recipe=recipe,
        timer="none",
    )
    assert record["status"] == "pass", (case, record["reason"])
    return record


if __name__ == "__main__":
    from runner.kernels.fmha.triton_forward import attention

    for case in CASES:
        check(attention, case, torch.device("cpu"))
    print(len(CASES), "cases right")
