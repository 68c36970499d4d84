"""`benchmark()`, as a notebook or a test suite uses it."""

import functools
import json
import pickle

import pytest
import torch
import torch.nn.functional as F

from runner import benchmark
from runner.commands import compare, report
from runner.measure.spec import Sampling
from runner.records.folder import read_records

checked = functools.partial(benchmark, timer="none")


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    monkeypatch.setattr("runner.api.Sampling", functools.partial(Sampling, warmup_s=0))


def double(x):
    return x * 2


def add(x):
    return x + x


def triple(x):
    return x * 3


def test_keyword_arguments_reach_both_and_their_tensors_are_checked():
    x, gain = torch.randn(32, 48), torch.randn(48)

    def reference(x, *, gain, dim):
        return (x * gain).softmax(dim)

    kwargs = {"gain": gain, "dim": 0}
    record = checked(reference, x, reference=reference, kwargs=kwargs, mode="bwd")
    assert (record["status"], record["options"], list(record["outputs"])) == (
        "pass",
        {"dim": 0},
        ["out", "dx", "dgain"],
    )
    assert (
        checked(lambda x, gain, dim: (x * gain).softmax(1), x, reference=reference, kwargs=kwargs)["status"] == "wrong"
    )


def test_tensors_inside_containers_are_varied_and_guarded():
    def total(parts, _scale):
        return (parts[0] + parts[1]["b"]) * _scale

    def spoiling(parts, _scale):
        return parts[0].add_(parts[1]["b"]) * _scale

    arguments = [torch.randn(300), {"b": torch.randn(300)}], 2
    assert checked(total, *arguments, reference=total)["status"] == "pass"
    assert "changed its input parts.0" in checked(spoiling, *arguments, reference=total)["reason"]
    assert checked(spoiling, *arguments, reference=total, inplace=["parts"])["status"] == "pass"


@pytest.mark.parametrize("pack", [lambda x: [x], lambda x: x, lambda x: {"scores": x}])
def test_drawn_inputs_keep_their_preconditions(pack):
    def make():
        return pack(torch.randn(16, 40).log_softmax(-1))

    assert checked(lambda p: p.exp(), reference=lambda scores: scores.softmax(-1), inputs=make)["status"] == "pass"


def test_what_the_reference_writes_in_place_is_judged():
    def update(cache, x):
        cache.add_(x)
        return x * 2

    inputs = torch.randn(300), torch.randn(300)
    assert checked(update, *inputs, reference=update, inplace=["cache"])["status"] == "pass"
    assert "input cache" in checked(lambda cache, x: x * 2, *inputs, reference=update, inplace=["cache"])["reason"]


def test_tolerance_and_a_rule_of_ones_own():
    def rough(x):
        return x * 2.00005

    x = torch.randn(500)
    assert checked(rough, x, reference=double)["status"] == "wrong"
    assert checked(rough, x, reference=double, tolerance=10)["status"] == "pass"
    assert checked(rough, x, reference=double, check=lambda a, b: torch.allclose(a, b, rtol=1e-3))["status"] == "pass"


@pytest.mark.parametrize(
    ("mode", "products", "elements"),
    [("fwd", 1, 512 + 768 + 384), ("bwd", 2, 2 * (512 + 768) + 384), ("fwdbwd", 3, 3 * (512 + 768) + 2 * 384)],
)
def test_flops_and_bytes_are_counted(mode, products, elements):
    record = benchmark(torch.mm, torch.randn(16, 32), torch.randn(32, 24), reference=torch.mm, mode=mode, budget_s=0)
    assert record["tflops"] * record["latency_us"] * 1e6 == pytest.approx(products * 2 * 16 * 32 * 24)
    assert record["gbps"] * record["latency_us"] * 1e3 == pytest.approx(4 * elements)


def test_stated_flops_win_and_attention_is_counted():
    q, attention = torch.randn(1, 2, 16, 8), F.scaled_dot_product_attention
    for stated, flops in ((None, 4 * 2 * 16 * 16 * 8), (1e6, 1e6)):
        record = benchmark(attention, q, q, q, reference=attention, flops=stated, budget_s=0)
        assert record["tflops"] * record["latency_us"] * 1e6 == pytest.approx(flops)


def test_a_list_is_sampled_in_turn_and_each_fault_costs_one_function():
    calls = []

    def noting(x, who):
        calls.append(who)
        return x * (3 if calls.count(who) > 9 and who == "tiring" else 2)

    def refusing(x):
        raise NotImplementedError("needs a GPU")

    noted = [functools.partial(noting, who=who) for who in ("a", "b", "tiring")]
    records = benchmark([*noted, triple, refusing, lambda x: 1 / 0], torch.randn(300), reference=double, budget_s=0.02)
    assert [record["status"] for record in records] == ["pass", "pass", "wrong", "wrong", "unsupported", "error"]
    assert records[0]["baseline_latency_us"] == records[1]["baseline_latency_us"] > 0
    assert calls[-10:-2].count("a") == 4  # the last two calls are for the peak memory
    assert all(text in str(records) for text in ("who=a", "who=b", "needs a GPU", "ZeroDivisionError", "speed-up"))


def test_with_no_reference_it_only_times():
    record = benchmark(triple, torch.randn(300), budget_s=0)
    assert "unchecked" in record["flags"] and "unchecked" in str(record)
    assert record["latency_us"] > 0 and record["speedup"] is None and record["rel_l2"] is None
    first, second = benchmark({"one": double, "two": triple}, torch.randn(300), budget_s=0)
    assert (first["speedup"], second["backend"], second["baseline"]) == (1, "two", "one")


def test_a_result_is_a_dict_that_prints_as_the_table_and_nothing_else_is_printed(capfd):
    record = benchmark(add, torch.randn(300), reference=double, budget_s=0)
    assert capfd.readouterr() == ("", "")
    assert json.loads(json.dumps(record)) == pickle.loads(pickle.dumps(record)) == dict(record)
    assert "speed-up" in repr(record) and "add" in repr(record) and "<" in record._repr_html_()


def test_a_failed_test_gets_the_reason_in_its_log(caplog):
    checked(triple, torch.randn(300), reference=double)
    assert "factor of 1.5" in caplog.text


def test_stored_records_are_reported_and_compared(tmp_path, capsys):
    for folder, function in (("old", double), ("new", triple)):
        for size in (300, 400, 300):  # the repeat replaces the first
            checked({"mine": function}, torch.randn(size), reference=double, out=tmp_path / folder)
    for factor in (2, 3):
        checked(lambda x, factor=factor: x * factor, torch.randn(300), reference=double, out=tmp_path / "lambdas")
    assert [record["dims"] for record in read_records(tmp_path / "old")] == [{"x_0": 400}, {"x_0": 300}]
    assert [record["status"] for record in read_records(tmp_path / "lambdas")] == ["pass", "wrong"]
    assert report.main([str(tmp_path / "old"), "--out", str(tmp_path / "report.md")]) == 0
    assert "mine" in (tmp_path / "report.md").read_text()
    assert compare.main([str(tmp_path / "old"), str(tmp_path / "new")]) == 1
    assert "pass → wrong" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mode": "train"}, "fwdbwd"),
        ({"tolerance": -1}, "tolerance must be a number from 0"),
        ({"reference": torch.nn.ReLU}, "not its class"),
        ({"flops": "many"}, "flops must be a number"),
        ({"inplace": ["y"]}, "no tensor argument 'y'"),
        ({"inputs": list}, "not both"),
        ({"reference": torch.ones(1)}, "reference must be a function"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises((TypeError, ValueError), match=words):
        benchmark(double, torch.randn(4), **{"reference": double} | settings)


def test_a_reference_whose_weights_cannot_be_widened_is_told_so():
    layer = torch.nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="make the module itself the reference"):
        checked(lambda x: layer(x), torch.randn(4, 4), reference=lambda x: layer(x))
