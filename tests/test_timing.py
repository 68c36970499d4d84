"""Timers and peak memory count what they should. Bounds are wide: how fast a kernel is, is no test's business."""

import itertools
import time

import numpy as np
import pytest
import torch
from harness import normal, trial

from runner import benchmark
from runner.measure.spec import Sampling
from runner.timing import timers
from runner.timing.sustained import Reading, watts

FP32 = torch.float32
MILLISECOND = 2_000_000  # cycles, at 2 GHz or less


def double(x):
    return x * 2


def doubled(function, device, size=4096, **keywords):
    return trial(function, normal(device, FP32, (size,)), double, device, **keywords)


def test_peak_memory_is_of_a_warmed_call(device):
    calls = itertools.count()

    def hungry_at_first(x):
        scratch = torch.zeros((256 if next(calls) == 0 else 8) * 2**20, dtype=torch.uint8, device=device)
        return torch.add(x, x, alpha=1 + int(scratch[0]))

    assert doubled(hungry_at_first, device, size=2**18)["peak_mib"] == pytest.approx(9, abs=0.01)


def test_numpy_memory_counts_on_a_cpu():
    def through_numpy(x):
        return x * float(np.full(2**20, 2.0)[0])

    assert doubled(through_numpy, torch.device("cpu"))["peak_mib"] == pytest.approx(8, abs=0.1)


def test_a_slow_start_is_not_measured():
    started = []

    def slow_at_first(x):
        started.append(time.perf_counter())
        if started[-1] - started[0] < 0.15:
            time.sleep(0.02)
        return x * 2

    record = doubled(slow_at_first, torch.device("cpu"), sampling=Sampling(budget_s=0))
    assert record["latency_us"] < 10_000


def test_set_up_is_timed_apart(device):
    def set_up(x):
        time.sleep(0.3)
        return double

    record = doubled(set_up, device)
    assert record["setup_s"] >= 0.3 and record["wall_us"] < 100_000


def test_a_speed_up_is_the_baseline_over_the_candidate():
    def slow(x):
        time.sleep(0.05)
        return x * 2

    record = doubled(double, torch.device("cpu"), baselines=[slow])
    assert 1 < record["speedup"] == pytest.approx(record["baseline_latency_us"] / record["latency_us"])
    assert record["speedup_low"] < record["speedup"] < record["speedup_high"]


def test_the_tenth_shape_is_still_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: x * 2, backend=backend, dynamic=False)
    for size in range(300, 310):
        assert benchmark(compiled, torch.randn(size), reference=double, timer="none")["status"] == "pass"
    assert len(graphs) >= 10


def test_benchmark_from_python(device):
    x = torch.randn(64, 64, device=device)
    before, random_state = x.clone(), torch.get_rng_state()
    record = benchmark(lambda x: x.mul_(2), x, reference=double, inplace=["x"], budget_s=0.05)
    assert (record["status"], record["baseline"]) == ("pass", "double") and record["latency_us"] > 0
    assert torch.equal(x, before) and torch.equal(torch.get_rng_state(), random_state)
    assert "factor of 1.5" in benchmark(lambda x: x * 3, x, reference=double)["reason"]
    with pytest.raises(ZeroDivisionError):
        benchmark(lambda x: 1 / 0, x, reference=double)


def test_busy_time_counts_overlaps_once_and_gaps_never():
    assert timers.busy_time([(50, 60), (0, 10), (5, 20), (6, 8)]) == 30


def on_a_side_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(MILLISECOND)
    return x * 2


@pytest.mark.gpu
def test_work_on_a_side_stream_counts(gpu):
    record = doubled(on_a_side_stream, gpu)
    assert record["latency_us"] > 900 and record["wall_us"] > 900


@pytest.mark.gpu
@pytest.mark.parametrize("timer", ["events", "graph"])
def test_events_refuse_work_that_they_would_miss(gpu, timer):
    record = doubled(on_a_side_stream, gpu, timer=timer)
    assert record["status"] == "error" and "timer=cupti" in record["reason"]


@pytest.mark.gpu
@pytest.mark.parametrize("timer", ["cupti", "events", "graph", "wall"])
def test_each_timer_sees_the_device_work(gpu, timer):
    def slow(x):
        torch.cuda._sleep(MILLISECOND)
        return x * 2

    record = doubled(slow, gpu, timer=timer, baselines=[double])
    assert record["status"] == "pass", record["reason"]
    assert record["latency_us"] > 900 and record["speedup"] < 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_launch_missing_from_a_graph(gpu):
    def set_up(x):
        saved, out = torch.cuda.current_stream(), torch.empty_like(x)

        def run(x):
            with torch.cuda.stream(saved):
                return torch.mul(x, 2, out=out)

        return run

    record = doubled(set_up, gpu, timer="graph")
    assert record["status"] == "error" and "graph" in record["reason"], record["reason"]
    assert doubled(set_up, gpu)["status"] == "pass"


@pytest.mark.gpu
def test_host_work_is_flagged_and_kept_out_of_latency(gpu):
    def dawdles(x):
        time.sleep(0.02)
        return x * 2

    record = doubled(dawdles, gpu)
    assert record["latency_us"] < 10_000 < record["wall_us"] and "host_bound" in record["flags"]
    assert record["env"]["sm_clock_mhz"] > 0 and record["env"]["other_processes"] is not None


@pytest.mark.gpu
def test_a_missing_profiler_names_the_other_timer(gpu, monkeypatch):
    monkeypatch.setattr(torch.profiler, "supported_activities", set)
    record = doubled(double, gpu)
    assert record["status"] == "error" and "timer=events" in record["reason"]


@pytest.mark.gpu
def test_a_call_that_runs_nothing_has_no_latency(gpu):
    record = trial(lambda x: x, normal(gpu, FP32, (4096,)), lambda x: x + 0, gpu)
    assert record["status"] == "error" and "ran nothing" in record["reason"]


@pytest.mark.gpu
def test_l2_is_cold(gpu):
    """Reading 16 MB stays under the memory's own peak, which L2 would exceed."""
    card = torch.cuda.get_device_properties(gpu)
    peak_gbps = 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8 / 1e9
    record = trial(torch.clone, normal(gpu, FP32, (4_000_000,)), lambda x: x + 0, gpu)
    print("copy of 16 MB:", record["latency_us"], "µs; peak", peak_gbps)
    assert 32e6 / record["latency_us"] / 1e3 < peak_gbps


def test_power_is_taken_between_the_steps_of_the_energy_counter():
    energies = [0, 0, 70_000, 70_000, 70_000, 70_000, 140_000, 140_000]
    readings = [Reading(0.025 * place, energy, 1500) for place, energy in enumerate(energies)]
    assert watts(readings) == pytest.approx(700) and watts(readings[:6]) is None


@pytest.mark.gpu
def test_the_sustained_timer_gives_the_clock_and_the_energy_of_a_call(gpu):
    inputs = normal(gpu, torch.bfloat16, (4096, 4096), (4096, 4096))
    found = trial(torch.matmul, inputs, lambda a, b: a @ b, gpu, timer="sustained")
    assert found["status"] == "pass" and found["clock_mhz"] > 0
    assert found["energy_mj"] == pytest.approx(found["power_w"] * found["latency_us"] / 1e3, rel=0.1)
    found = trial(torch.Tensor.mul_, inputs, lambda a, b: a * b, gpu, timer="sustained", backend={"inplace": ["a"]})
    assert found["status"] == "error" and "changes them" in found["reason"]
