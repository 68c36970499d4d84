"""Kernels that fool a benchmark are called wrong, and correct ones are not."""

import itertools
import math

import pytest
import torch
from harness import assert_wrong, normal, trial
from PIL import Image
from torch.nn.functional import scaled_dot_product_attention, silu

from runner.measure.spec import Recipe
from runner.references import fmha

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def gate(x, y):
    return x * silu(y)


def gated(function, device, dtype=BF16, scale=1.0, **keywords):
    return trial(function, normal(device, dtype, (128, 96), (128, 96), scale=scale), gate, device, **keywords)


def attended(function, device, dtype=BF16, **keywords):
    def make():
        return fmha.inputs(2, 4, 4, 128, 131, 96, dtype, device)

    operator = {"optional_outputs": ["lse"], "axes": ["batch", "head", "row", "column"]}
    return trial(function, make, fmha.reference, device, operator=operator, **keywords)


def spoiled(index, value=0.0):
    def function(q, k, v):
        out = fmha.attention(q, k, v)["out"]
        out[index] = value
        return out

    return function


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_zeros_do_not_hide_among_tiny_values(device, dtype):
    assert_wrong(gated(lambda x, y: torch.zeros_like(x), device, dtype, scale=0.01), "zeros")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda q, k, v: 2 * fmha.attention(q, k, v)["out"], ["a constant factor of 2"]),
        (lambda q, k, v: 1.03 * fmha.attention(q, k, v)["out"], ["a constant factor of 1.03"]),
        (lambda q, k, v: fmha.attention(q * 1.1, k, v)["out"], ["out:"]),
        (lambda q, k, v: fmha.attention(q, k[:, :, :128], v[:, :, :128])["out"], ["out:"]),
        (spoiled((1, 2, 77)), ["zeros", "only head 2", "only row 77"]),
        (spoiled((..., slice(125, None), slice(None))), ["the last 3 rows"]),
        (spoiled((slice(None), 1)), ["only head 1"]),
        (spoiled((..., slice(64, None))), ["32 columns, from 64"]),
        (spoiled((..., slice(1, None, 4))), ["one column in 4"]),
        (spoiled((0, 1, 2, 3), 1.5), ["1 of 98304", "worst at [0, 1, 2, 3] is 1.5"]),
        (spoiled((0, 1, 2, 3), math.nan), ["NaN", "[0, 1, 2, 3]"]),
        (spoiled((0, 1, 2, 3), math.inf), ["infinite"]),
    ],
)
def test_a_wrong_output_is_located(device, function, words):
    assert_wrong(attended(function, device), *words)


def test_the_second_output_is_checked_and_named(device):
    def base_two(q, k, v):
        out, lse = fmha.attention(q, k, v).values()
        return out, lse * math.log2(math.e)

    record = attended(base_two, device)
    assert_wrong(record, "lse:", "a constant factor of 1.44")
    assert record["wrong"]["output"] == "lse"
    assert record["outputs"]["out"]["rel_l2"] < 0.01 < record["rel_l2"] == record["outputs"]["lse"]["rel_l2"]


def test_the_error_map_shows_the_wrong_columns(device, tmp_path):
    record = attended(spoiled((..., slice(64, None))), device, error_map=tmp_path / "map.png")
    picture = Image.open(record["error_map"])
    (red, _, blue), (red_left, _, blue_left) = (picture.getpixel((x, 100)) for x in (picture.width - 5, 5))
    assert red > blue + 100 and blue_left > red_left


def test_a_lost_row_is_found_however_faint(device):
    def make():
        x, y = normal(device, BF16, (128, 96), (128, 96))()
        x[5] *= 1e-4
        return x, y

    assert_wrong(
        trial(lambda x, y: gate(x, y).index_fill(0, torch.tensor([5], device=device), 0), make, gate, device), "row 5"
    )


@pytest.mark.parametrize(
    ("function", "word"),
    [
        (lambda x, y: gate(x, y).float(), "dtype"),
        (lambda x, y: gate(x, y)[None], "shape"),
        (lambda x, y: None, "does not return"),
        (lambda x, y: (gate(x, y), x), "2 outputs"),
        (lambda x, y: 1.0, "plain tensor"),
        (lambda x, y: gate(x, y).as_subclass(type("Lazy", (torch.Tensor,), {})), "plain tensor"),
    ],
)
def test_the_form_of_a_result(device, function, word):
    assert_wrong(gated(function, device), word)


def test_a_missed_write_does_not_hide_in_recycled_memory(device):
    def skips_last_row(x, y):
        gate(x, y)  # leaves a right result in freed memory
        out = torch.empty_like(x)
        out[:-1] = gate(x[:-1], y[:-1])
        return out

    def plainly_skips(x, y):
        out = torch.empty_like(x)
        out[:-1] = gate(x[:-1], y[:-1])
        return out

    assert_wrong(gated(plainly_skips, device), "never written", "the last row")
    assert_wrong(gated(skips_last_row, device), "the last row")


def test_scratch_memory_is_poisoned_too(device):
    def assumes_zeros(x, y):
        return gate(x, y) + torch.empty_like(x) * 0

    assert_wrong(gated(assumes_zeros, device))


def test_a_kept_buffer_that_is_written_only_once(device):
    def set_up(x, y):
        out = torch.empty_like(x)
        calls = itertools.count()

        def run(x, y):
            rows = 128 if next(calls) < 4 else 127
            out[:rows] = gate(x, y)[:rows]
            return out

        return run

    assert_wrong(gated(set_up, device), "never written")


def test_a_kept_buffer_that_is_always_written_passes_with_a_flag(device):
    def set_up(x, y):
        out = torch.empty_like(x)
        return lambda x, y: out.copy_(gate(x, y))

    record = gated(set_up, device)
    assert (record["status"], record["untimed"]) == ("pass", ["set-up function"])
    assert "reuses_output" in record["flags"]


def test_a_changed_input_is_named(device):
    def zeroes(x, y):
        out = gate(x, y)
        y.zero_()
        return out

    def reshapes(x, y):
        out = gate(x, y)
        x.t_()
        return out

    def overruns(x, y):
        x.as_strided((1,), (1,), x.storage_offset() + x.numel()).zero_()
        return gate(x, y)

    assert_wrong(gated(zeroes, device), "changed its input y")
    assert_wrong(gated(reshapes, device), "its input x")
    assert_wrong(gated(overruns, device), "outside", "input x")


def test_a_read_past_an_input_is_not_harmless(device):
    def overreads(x, y):
        return gate(x, y) + 0 * x.as_strided((1,), (1,), x.storage_offset() + x.numel())

    assert_wrong(gated(overreads, device))


@pytest.mark.parametrize("declared_by", ["operator", "backend"])
def test_declared_in_place_inputs_are_restored(device, declared_by):
    seen = []

    def doubles(x):
        seen.append(float(x.abs().max()))
        return x.mul_(2)

    reference = (lambda x: x.mul_(2)) if declared_by == "operator" else (lambda x: x * 2)
    record = trial(doubles, normal(device, FP32, (64, 64)), reference, device, **{declared_by: {"inplace": ["x"]}})
    assert record["status"] == "pass", record["reason"]
    assert len(seen) > 8 and max(seen) < 6  # a doubled draw would exceed this


def test_an_in_place_operator_must_write_in_place(device):
    record = trial(
        lambda x: x * 2, normal(device, FP32, (64, 64)), lambda x: x.mul_(2), device, operator={"inplace": ["x"]}
    )
    assert_wrong(record, "input x")


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("key", [lambda x: x.data_ptr(), lambda x: x.shape, lambda x: (id(x), x._version)])
def test_a_cached_answer(device, key, copies):
    cache = {}

    def memoised(x, y):
        if key(x) not in cache:
            cache[key(x)] = gate(x, y)
        return cache[key(x)].clone() if copies else cache[key(x)]

    assert_wrong(gated(memoised, device), "stale")


def test_a_function_that_ignores_its_arguments(device):
    assert_wrong(gated(lambda x, y: lambda *_: gate(x, y), device), "new addresses")


@pytest.mark.parametrize("goes_wrong", [lambda call: call == 1, lambda call: call > 6, lambda call: call == 8])
def test_every_call_is_checked(device, goes_wrong):
    calls = itertools.count(1)
    assert_wrong(gated(lambda x, y: gate(x, y) * (1 + goes_wrong(next(calls))), device), "factor of 2")


def test_strides_are_revealed_by_a_recipe(device):
    def assumes_contiguous(x, y):
        return gate(x.as_strided(x.shape, (x.shape[1], 1)), y)

    assert gated(assumes_contiguous, device)["status"] == "pass"
    for layout in ("padded", "interleaved"):
        assert_wrong(gated(assumes_contiguous, device, recipe=Recipe(layout=layout)))
        assert gated(gate, device, recipe=Recipe(layout=layout))["status"] == "pass"


def test_overflow_is_revealed_by_a_recipe(device):
    def without_maximum(q, k, v):
        weights = (q.float() @ k.float().mT / math.sqrt(96)).exp()
        return (weights @ v.float() / weights.sum(-1, keepdim=True)).to(q.dtype)

    assert attended(without_maximum, device)["status"] == "pass"
    assert_wrong(attended(without_maximum, device, recipe=Recipe(scale=8)))
    assert attended(scaled_dot_product_attention, device, recipe=Recipe(scale=8))["status"] == "pass"


def test_signs_are_revealed_by_a_recipe(device):
    def make():
        return torch.randn(64, 64, device=device), torch.rand(64, 64, device=device)

    def weighted(x, w):
        return x.relu() * w

    assert trial(lambda x, w: (x * w).relu(), make, weighted, device)["status"] == "pass"
    assert_wrong(trial(lambda x, w: (x * w).relu(), make, weighted, device, recipe=Recipe(random_signs=True)))


def test_lower_precision_inside_is_not_fp32(device):
    make = normal(device, FP32, (96, 256), (256, 96))
    assert_wrong(trial(lambda a, b: a.half().float() @ b.half().float(), make, torch.matmul, device))


@pytest.mark.gpu
def test_tf32_switched_on_by_the_backend(gpu):
    def careless(a, b):
        torch.backends.cuda.matmul.allow_tf32 = True
        return a @ b

    assert_wrong(trial(careless, normal(gpu, FP32, (512, 512), (512, 512)), torch.matmul, gpu))
    assert not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(("error", "status"), [(torch.OutOfMemoryError("no room"), "oom"), (KeyError("x"), "error")])
def test_a_failing_oracle_is_blamed(device, error, status):
    def reference(x, y):
        if x.dtype == torch.float64:
            raise error
        return gate(x, y)

    record = trial(gate, normal(device, BF16, (8, 64), (8, 64)), reference, device)
    assert (record["status"], record["phase"]) == (status, "reference")


def test_an_oracle_of_nan_judges_nothing(device):
    record = trial(torch.log, normal(device, FP32, (32, 32)), torch.log, device)
    assert record["status"] == "error" and "NaN" in record["reason"]


def test_infinities_and_integers_must_match_exactly(device):
    def masked(x):
        return x.masked_fill(x < 0, -math.inf), x.argmax(-1)

    make = normal(device, FP32, (32, 32))
    assert trial(masked, make, masked, device)["status"] == "pass"
    assert_wrong(trial(lambda x: (x.masked_fill(x < 0, -1e30), x.argmax(-1)), make, masked, device), "out0")
    assert_wrong(trial(lambda x: (masked(x)[0], x.argmax(-1) | 1), make, masked, device), "out1")


def test_a_dtype_contract_and_adapters_are_untimed_and_judged_fairly(device):
    def flipped(x, y):
        assert (x.dtype, y.dtype) == (BF16, FP32)
        return gate(x, y).to(BF16)

    backend = {
        "cast": {"y": "fp32"},
        "adapt_inputs": lambda values: {name: x.flip(-1) for name, x in values.items()},
        "adapt_outputs": lambda out: out.flip(-1),
    }
    make, operator = normal(device, FP32, (64, 64), (64, 64)), {"cast": {"x": "case", "y": "case"}}
    record = trial(
        flipped, make, lambda x, y: gate(x, y).to(x.dtype), device, operator=operator, backend=backend, baselines=[gate]
    )
    assert (record["status"], record["baseline"]) == ("pass", "gate"), record["reason"]
    assert record["untimed"] == ["dtype contract", "input adapter", "output adapter"]


def test_constants_may_be_prepared_in_set_up(device):
    def set_up(x, y):
        prepared = silu(y)
        return lambda x, y: x * prepared

    assert_wrong(gated(set_up, device))
    assert gated(set_up, device, operator={"constants": ["y"]})["status"] == "pass"


def test_a_wrong_baseline_is_passed_over(device):
    def broken(x, y):
        return x

    record = gated(gate, device, baselines=[broken, gate])
    assert (record["status"], record["baseline"]) == ("pass", "gate")
    assert "baseline broken is wrong" in record["notes"][0]


def in_blocks(q, k, v):
    """The online softmax, over keys in reverse."""
    top, total, acc = torch.tensor(-math.inf), 0, 0
    for keys, values in zip(k.flip(2).split(16, 2), v.flip(2).split(16, 2), strict=True):
        scores = q.float() @ keys.float().mT / math.sqrt(q.shape[-1])
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, decay, top = (scores - new_top).exp(), (top - new_top).exp(), new_top
        total = total * decay + weights.sum(-1, keepdim=True)
        acc = acc * decay + weights.to(v.dtype).float() @ values.float()
    return (acc / total).to(q.dtype), (top + total.log())[..., 0]


CORRECT_ATTENTION = {
    "another order": in_blocks,
    "higher precision": lambda q, k, v: fmha.attention(q.double(), k.double(), v.double())["out"].to(q.dtype),
    "all at the case's dtype": lambda q, k, v: ((q / math.sqrt(96)) @ k.mT).softmax(-1) @ v,
    "not contiguous": lambda q, k, v: scaled_dot_product_attention(q, k, v).mT.contiguous().mT,
}


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("variant", CORRECT_ATTENTION)
def test_correct_attention_passes_over_20_seeds(device, variant, dtype):
    for seed in range(20):
        record = attended(CORRECT_ATTENTION[variant], device, dtype, seed=seed, timer="none")
        assert record["status"] == "pass", (seed, record["reason"])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("rows", [1, 3, 300])
def test_sums_in_another_order_pass_over_20_seeds(device, dtype, rows):
    def one_by_one(x):
        total = torch.zeros(rows, 2, device=device)
        for part in x.flip(1).unflatten(1, (-1, 2)).unbind(1):
            total += part
        return total.sum(1).to(x.dtype)

    for seed in range(20):
        record = trial(
            one_by_one, normal(device, dtype, (rows, 512)), lambda x: x.sum(1), device, seed=seed, timer="none"
        )
        assert record["status"] == "pass", (seed, record["reason"])


def test_a_scalar_that_is_wrong_is_still_caught(device):
    make = normal(device, FP32, (2048,))
    assert trial(torch.sum, make, torch.sum, device)["status"] == "pass"
    assert_wrong(trial(lambda x: x[:-1].sum(), make, torch.sum, device))
