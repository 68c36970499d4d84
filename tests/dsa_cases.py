"""Awkward DSA problems, under the runner's pass rule. As a script, it runs the Triton kernels on the CPU."""

from functools import partial

import torch
from harness import trial

from runner.measure.spec import Recipe
from runner.references import dsa_index

BF16, FP16, FP32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
# (b, sq, sk, h, d), dtype, ranges, layout
CASES = [
    ((2, 67, 141, 3, 48), BF16, "none", None),
    ((1, 150, 70, 8, 128), FP16, "causal", None),  # the first rows have no keys
    ((2, 130, 333, 8, 64), BF16, "packed", "padded"),
    ((2, 70, 300, 1, 32), BF16, "random", None),
    ((1, 1, 1, 1, 8), FP16, "none", None),
    ((1, 19, 200, 32, 128), BF16, "none", None),
    ((1, 11, 130, 64, 128), BF16, "causal", None),
    ((1, 5, 77, 100, 16), FP16, "random", None),
    ((2, 21, 203, 64, 128), FP8, "causal", None),
    ((1, 67, 141, 3, 48), FP8, "none", "padded"),
]
TRITON_ONLY = [
    ((2, 33, 50, 3, 21), FP16, "causal", "interleaved"),
    ((1, 40, 50, 2, 200), BF16, "none", None),
    ((1, 33, 50, 4, 32), FP32, "packed", None),
]


def check(function, case, device, backward=False):
    sizes, dtype, ranges, layout = case

    def make():
        values = dsa_index.inputs(
            *sizes, dtype, device, ranges.replace("random", "none"), mode="bwd" if backward else "fwd"
        )
        if ranges == "random":  # for each batch item; some empty, some past either end
            b, sq, sk, *_ = sizes
            values["start"], values["end"] = torch.randint(-20, sk + 20, (2, b, sq), dtype=torch.int32, device=device)
        return values

    operator = {"positional": ["q", "weights", "k"]}
    record = trial(
        function,
        make,
        dsa_index.reference,
        device,
        operator=operator,
        recipe=Recipe(layout=layout),
        timer="none",
        backward=backward,
    )
    assert record["status"] == "pass", (case, record["reason"])
    return record


if __name__ == "__main__":
    from runner.kernels.dsa_index.scores import index_scores

    scores, cpu = partial(index_scores, language="triton"), torch.device("cpu")
    for case in [*CASES[:5], CASES[-1], *TRITON_ONLY]:
        check(scores, case, cpu)
    for case in [((2, 20, 70, 3, 16), FP16, "random", "padded"), ((1, 35, 40, 2, 16), FP32, "none", None)]:
        assert check(scores, case, cpu, backward=True)["gradcheck"] == "pass"
    compiled = torch.compile(scores, fullgraph=True, backend="aot_eager")
    check(compiled, ((1, 9, 20, 2, 16), FP32, "causal", None), cpu, backward=True)
    print("all right")
