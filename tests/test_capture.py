"""`capture`, and `inputs=DIR`, which replays it."""

import json
import math
import types

import pytest
import torch
import torch.nn.functional as F
from harness import ROOT
from in_process import measured, planned

from runner import benchmark, capture
from runner.errors import UsageError
from runner.measure.replay import rebuild
from runner.present.scores import score_lines
from runner.records.captured import read_capture
from runner.records.folder import read_records
from runner.records.schema import blank
from runner.references import fmha
from runner.references.fmha_calls import from_sdpa

CPU = torch.device("cpu")
SOFTMAX = [ROOT / "examples" / "softmax"]


@pytest.fixture
def library():
    return types.SimpleNamespace(f=lambda *args, **kwargs: args[0].mul_(2))


def test_distinct_calls_are_counted_and_come_back_as_they_were(tmp_path, library, device):
    x = torch.randn(7, 12, device=device)[:, 1::2].T
    mask = torch.rand(6, device=device).gt(0.5).expand(3, 6)
    first, original = x.clone(), library.f
    options = {"limits": (-math.inf, 2), "dtype": torch.half, "more": {"masks": [mask, None]}}
    with capture(library, "f", tmp_path):
        assert all(library.f(x, "sum", **options) is x for _ in range(3))
        library.f(x.contiguous(), "sum", **options)
        library.f(x, "mean", **options)
    assert library.f is original and [call["count"] for call in read_capture(tmp_path).calls] == [3, 1, 1]
    (replayed, how), keywords = rebuild(read_capture(tmp_path), 0, device)
    assert torch.equal(replayed, first) and (replayed.stride(), replayed.data_ptr() % 16, how) == ((2, 12), 4, "sum")
    assert keywords["more"]["masks"][0].stride() == (0, 1) and torch.equal(keywords["more"]["masks"][0], mask)
    assert (keywords["limits"], keywords["dtype"]) == ((-math.inf, 2), torch.half)


def test_values_beyond_the_limit_are_drawn_like_them(tmp_path, library):
    big, offsets = torch.rand(300, 1000) + 5, torch.tensor([0, 3, 300])
    with capture(library, "f", tmp_path, max_mib=0.01):
        library.f(big.clone(), offsets)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 0.01 * 2**20
    (lookalike, same), _ = rebuild(read_capture(tmp_path), 0, CPU)
    assert torch.equal(same, offsets) and lookalike.min() >= 5 and lookalike.std() == pytest.approx(0.28, abs=0.02)


def test_methods_are_captured_without_self_and_restored_after_an_error(tmp_path):
    layer, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    for owner in (torch.nn.Linear, layer):
        with pytest.raises(KeyError), capture(owner, "forward", folder := tmp_path / type(owner).__name__):
            layer(x)
            raise KeyError
        assert read_capture(folder).calls[0]["args"] == [{"tensor": 0}]
    assert "forward" not in vars(layer) and not hasattr(torch.nn.Linear.forward, "__wrapped__")


def test_nothing_is_overwritten_and_no_call_is_a_warning(tmp_path, library):
    with pytest.warns(UserWarning, match="nothing called f"), capture(library, "f", tmp_path):
        pass
    with capture(library, "f", tmp_path):
        library.f(torch.ones(2))
    with pytest.raises(FileExistsError), capture(library, "f", tmp_path):
        pass


def test_a_users_operator_replays_with_nothing_declared(tmp_path, library):
    with capture(library, "f", tmp_path):
        library.f(torch.randn(40, 9, dtype=torch.bfloat16).T)
        library.f(torch.randn(2, 3, 50))
        library.f(torch.randn(4, 50), dim=0)
        library.f(torch.randn(4, 50), object())
    records = measured(tmp_path, "kernel=softmax", f"inputs={tmp_path}", "backend=fused", folders=SOFTMAX)
    assert [(record["shape"], record["dtype"], record["status"]) for record in records] == [
        ("call1", "bf16", "pass"),
        ("call2", "fp32", "pass"),
        ("call3", "fp32", "unsupported"),
        ("call4", "fp32", "unsupported"),
    ]
    assert (records[0]["dims"], records[0]["cost"]["flops"]) == ({"rows": 9, "columns": 40}, 5 * 9 * 40)
    assert (records[1]["dims"], records[1]["cost"]["bytes"]) == ({"x_0": 2, "x_1": 3, "x_2": 50}, 2 * 4 * 300)
    assert "'dim'" in records[2]["reason"] and "object" in records[3]["reason"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 0.7},
        {"attn_mask": torch.ones(5, 9, dtype=torch.bool).tril(4)},
        {"attn_mask": torch.full((1, 1, 5, 9), -math.inf, dtype=torch.float64).triu(5)},
        {"attn_mask": torch.ones(5, 9, dtype=torch.bool)},
    ],
)
def test_fmha_computes_what_the_captured_attention_did(options):
    q, k, v = (torch.randn(2, heads, rows, 8, dtype=torch.float64) for heads, rows in ((4, 5), (2, 9), (2, 9)))
    expected = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    torch.testing.assert_close(fmha.reference(**from_sdpa(q, k, v, enable_gqa=True, **options))["out"], expected)


@pytest.mark.parametrize(
    "options",
    [{"dropout_p": 0.1}, {"attn_mask": torch.eye(5, dtype=torch.bool)}, {"attn_mask": torch.ones(5, 5).triu(1)}],
)
def test_attention_that_fmha_cannot_express_is_refused(options):
    with pytest.raises(NotImplementedError):
        from_sdpa(*torch.randn(3, 1, 2, 5, 8), **options)


def test_benchmark_replays_a_capture(tmp_path):
    with capture(F, "softmax", tmp_path / "calls"):
        for dim in (0, 1, 1):
            F.softmax(torch.randn(20, 30), dim=dim)
    records = benchmark(torch.softmax, reference=F.softmax, inputs=tmp_path / "calls", budget_s=0, out=tmp_path / "out")
    assert [(record["status"], record["count"]) for record in read_records(tmp_path / "out")] == [
        ("pass", 1),
        ("pass", 2),
    ]
    assert "in total for the 3 captured calls" in str(records)


def edit_manifest(folder, change):
    manifest = json.loads((folder / "calls.json").read_text())
    change(manifest)
    (folder / "calls.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: (folder / "calls.json").unlink(), "calls.json: No such file"),
        (lambda folder: (folder / "calls.json").write_text('{"format": 1, "fun'), "calls.json is damaged"),
        (lambda folder: (folder / "calls.json").write_text("[]"), "calls.json is damaged"),
        (lambda folder: (folder / "call1.safetensors").unlink(), "call1.safetensors: No such file"),
        (lambda folder: (folder / "call1.safetensors").write_bytes(b"\x80\x04."), "call1.safetensors is damaged"),
        (lambda folder: edit_manifest(folder, lambda m: m.update(format=2)), "newer"),
        (lambda folder: edit_manifest(folder, lambda m: m["calls"][0].pop("count")), "'count' is missing"),
        (lambda folder: edit_manifest(folder, lambda m: m["calls"][0].update(tensors=[])), "an argument of call 1"),
    ],
)
def test_a_damaged_capture_is_refused_by_name(tmp_path, library, damage, words):
    with capture(library, "f", tmp_path):
        library.f(torch.randn(4, 50))
    damage(tmp_path)
    with pytest.raises(UsageError, match=words):
        planned("kernel=swiglu", f"inputs={tmp_path}")


def test_a_call_keeps_its_dtype_unless_the_command_casts_it(tmp_path, library):
    with capture(library, "f", tmp_path):
        library.f(torch.randn(1, 4, 50, dtype=torch.float64))
    with pytest.raises(UsageError, match="cast it with dtype=bf16"):
        planned("kernel=swiglu", f"inputs={tmp_path}")
    (record,) = measured(tmp_path, "kernel=swiglu", f"inputs={tmp_path}", "backend=eager", "dtype=fp16")
    assert (record["status"], record["dims"]) == ("pass", {"batch": 1, "tokens": 4, "ffn": 25})


def test_the_total_is_weighted_by_the_counts():
    def record(backend, count, latency_us):
        timing = {"latency_us": latency_us, "baseline": "cudnn", "baseline_latency_us": 30, "speedup": 3}
        status = "pass" if latency_us else "wrong"
        return (
            blank() | {"kernel": "fmha", "backend": backend, "dtype": "bf16", "count": count, "status": status} | timing
        )

    assert score_lines([record("a", 1, 60), record("a", 9, 10), record("b", 1, 60), record("b", 9, None)]) == [
        "fmha a bf16: 150 µs in total for the 10 captured calls, 2.00× as fast as cudnn",
        "fmha b bf16: no total, since 9 of the 10 captured calls have no time",
    ]
    assert score_lines([record("c", 1, None) | {"status": "unsupported"}]) == []
