"""`python -m runner profile`."""

import math
import stat
from pathlib import Path

import pytest
import torch
from harness import FIXTURES, QUICK, TOY, normal, run
from made_up import ENV, LAUNCH, record

from runner.measure.spec import Backend, Conditions, Operator, Wrong
from runner.measure.trial import Trial
from runner.present.labels import launch_name
from runner.present.profiles import print_profiles
from runner.profiling import ncu
from runner.profiling.diagnosis import diagnose
from runner.profiling.launches import host_time
from runner.profiling.occupancy import Limits, occupancy

HOPPER = Limits(sms=132, threads=2048, blocks=32, registers=65536, shared_bytes=228 * 1024, reserved_bytes=1024)


def test_on_a_cpu_there_is_a_row_for_each_operator(tmp_path):
    done = run(tmp_path, "profile", *TOY, "backend=add", "backend.repeats=3", "impl=knobs:dawdles")
    add, dawdles = done.records
    assert done.code == 0 and [launch["name"] for launch in add["launches"]] == ["aten::add"] * 3
    starts = [launch["start_us"] for launch in add["launches"]]
    assert starts == sorted(starts) and all(launch["us"] > 0 for launch in add["launches"])
    assert dawdles["diagnosis"].endswith("outside torch's operators") and dawdles["diagnosis"] in done.out
    assert any(line.split() == ["add", "repeats=3", "knobs:dawdles"] for line in done.out.splitlines())


@pytest.mark.parametrize("inplace", [[], ["x"]])
def test_the_host_time_is_of_calls_with_no_check_between_them_but_the_last_is_checked(monkeypatch, device, inplace):
    monkeypatch.setattr("runner.profiling.launches.HOST_S", 0.02)
    events, factor = [], [2]

    def double(x):
        events.append("call")
        return x.mul_(factor[0]) if inplace else x * factor[0]

    operator = Operator(normal(device, torch.float32, 64), lambda x: 2 * x, torch.float32)
    attempt = Trial(operator, Backend("double", lambda: double, inplace=inplace), Conditions(device, "wall"))
    attempt.check(attempt.solve())
    subject, judge = attempt.subject, attempt.subject._judge
    monkeypatch.setattr(subject, "_judge", lambda *given: events.append("check") or judge(*given))
    events.clear()
    assert host_time(subject) > 0
    assert len(events) > 3 and events.index("check") == len(events) - 1
    factor[0] = 3
    with pytest.raises(Wrong):
        host_time(subject)


@pytest.mark.parametrize(
    ("threads", "registers", "shared", "warps", "limiter"),
    [
        (256, 32, 0, 64, "warps"),
        (32, 16, 0, 32, "blocks"),
        (256, 33, 0, 48, "registers"),  # 33 is given out as 40
        (96, 168, 0, 12, "registers"),
        (128, 32, 57 * 1024, 12, "shared memory"),  # four would fit, but for the reserved KiB
    ],
)
def test_occupancy(threads, registers, shared, warps, limiter):
    launch = {"grid": [66, 4, 1], "block": [threads, 1, 1], "registers": registers, "shared_bytes": shared}
    waves = 2 / (warps * 32 / threads)
    assert occupancy(launch, HOPPER) == {"occupancy": warps / 64, "limiter": limiter, "waves": waves}


def profiled(launches, **fields):
    env = ENV | {"device": "cuda", "sms": 132}
    return record(**{"task": "profile", "launches": launches, "host_us": 20.0, "env": env} | fields)


def stalled(reason, **counters):
    return {"counters": counters | {"stalls": {reason: 0.6, "wait": 0.1}}}


@pytest.mark.parametrize(
    ("launch", "fields", "sentence"),
    [
        ({}, {}, None),
        ({"us": 16}, {"host_us": 140}, "the host takes 140 µs round 16.0 µs of work"),
        ({}, {"roofline": 0.94, "gbps": 2820}, "at 94% of copy bandwidth"),
        ({}, {"roofline": 0.9}, "at 90% of the matmul rate"),
        ({"grid": [4, 2, 1]}, {}, "8 blocks on 132 SMs"),
        ({"local_bytes": 256}, {}, "each thread spills 256 bytes to local memory, with 32 registers"),
        ({"local_bytes": 256} | stalled("wait", local_loads=0), {}, None),
        (stalled("mio_throttle", bank_conflicts=0.9), {}, "90% of its passes through shared memory are bank conflicts"),
        (stalled("math_pipe_throttle", bank_conflicts=0.9), {}, None),
        ({"waves": 1.03}, {}, "1.03 waves of blocks, so most of the GPU is idle during the last"),
        ({"occupancy": 0.1} | stalled("long_scoreboard", tensor=0.8), {}, None),
    ],
)
def test_a_diagnosis_needs_its_evidence(launch, fields, sentence):
    assert diagnose(profiled([LAUNCH | launch], **fields)) == sentence


def test_a_small_launch_does_not_speak_for_the_call():
    tiny = LAUNCH | {"name": "reduce", "us": 2, "grid": [1, 1, 1]}
    assert diagnose(profiled([LAUNCH, tiny])) is None
    assert diagnose(profiled([LAUNCH, tiny | {"us": 900}])) == "reduce: 1 block on 132 SMs"


def test_the_launches_fit_the_terminal(capsys):
    first = LAUNCH | {"name": "long_name_" * 30} | stalled("long_scoreboard", tensor=0.5, dram=0.25)
    copy = {"name": "Memcpy DtoD (Device -> Device)", "us": 5, "start_us": 107}
    print_profiles([profiled([first, copy]), profiled([LAUNCH], backend="peer")], Path())
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 100 and ["gaps", "7.00", "µs"] in [line.split() for line in lines]
    assert "      tensor cores 50%; DRAM 25%; stalls long_scoreboard 60%, wait 10%" in lines


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("_forward", "_forward"),
        ("Memcpy DtoD (Device -> Device)", "Memcpy DtoD (Device -> Device)"),
        ("plain(float const*, float*)", "plain"),
        ("void flash::fwd<flash::Traits<128, (bool)0> >(flash::Params)", "fwd"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)",
            "CUDAFunctor_add (vectorized_elementwise_kernel)",
        ),
    ],
)
def test_a_kernels_name_is_shortened(name, short):
    assert launch_name(name) == short


@pytest.mark.parametrize(
    ("said", "why"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "keeps them for root"),
        ("==ERROR== Failed to initialize the profiler", "ncu says: Failed to initialize the profiler"),
        ("==WARNING== No kernels were profiled.", "ncu saw no kernel"),
    ],
)
def test_where_ncu_gives_nothing_a_line_says_why(tmp_path, monkeypatch, said, why):
    (program := tmp_path / "bin" / "ncu").parent.mkdir()
    program.write_text(f"#!/bin/sh\necho '{said}'\n")
    program.chmod(stat.S_IRWXU)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(ncu.Unavailable, match=why):
        ncu.collect({"timeout": 60}, tmp_path / "case.ncu-rep")


def test_counters_go_to_the_launch_of_the_same_size():
    stall = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio".format
    row = {"Grid Size": "(8192, 1, 1)", "Block Size": "(256, 1, 1)", ncu.PERCENTAGES["dram"]: "75"}
    row |= {ncu.PERCENTAGES["tensor"]: "n/a", stall("selected"): "1", stall("wait"): "3", stall("barrier"): "0"}
    row |= dict(zip(ncu.RATIOS["bank_conflicts"], ["1,000", "4,000"], strict=True))
    other, own = LAUNCH | {"grid": [1, 1, 1]}, dict(LAUNCH)
    assert ncu.add_counters([other, own], [row]) == [
        "no counters for 1 of its 2 kernels: under ncu, the call ran others"
    ]
    assert own["counters"] == {"dram": 0.75, "bank_conflicts": 0.25, "stalls": {"wait": 0.75}}


def agrees_with_ncu(found, folder):
    """Each launch's resources equal ncu's, and its time is within 3 µs or a tenth."""
    kernels = [launch for launch in found["launches"] if "registers" in launch]
    for launch, row in zip(kernels, ncu.read(folder / found["ncu_report"]), strict=True):
        theirs = {name: ncu.number(text) for name, text in row.items()}
        print(launch_name(launch["name"]), launch["us"], "µs; ncu:", theirs["gpu__time_duration.sum"] / 1e3)
        assert launch["registers"] == theirs["launch__registers_per_thread"]
        assert math.prod(launch["grid"]) == theirs["launch__grid_size"]
        assert launch["shared_bytes"] == sum(theirs[f"launch__shared_mem_per_block_{x}"] for x in ("static", "dynamic"))
        assert launch["occupancy"] == pytest.approx(theirs["sm__maximum_warps_per_active_cycle_pct"] / 100, abs=1e-3)
        assert launch["waves"] == pytest.approx(theirs["launch__waves_per_multiprocessor"], abs=0.011)
        assert launch["us"] == pytest.approx(theirs["gpu__time_duration.sum"] / 1e3, abs=3, rel=0.1)
        assert launch["local_bytes"] is not None and launch["counters"]["stalls"]


FAULTS = {
    "host": "the host takes",
    "ceiling": "of copy bandwidth",
    "launches": "launches, of which",
    "few_blocks": "8 blocks on",
    "tail": "1.03 waves",
    "spills": "spills 256 bytes",
}
FAULTS_IN_COUNTERS = {
    "banks": "bank conflicts",
    "strides": "not coalesced",
    "occupancy": "shared memory holds its occupancy",
}


@pytest.mark.gpu
@pytest.mark.parametrize("counters", [False, True])
def test_each_fault_gets_its_diagnosis(tmp_path, hopper, counters):
    faults = FAULTS_IN_COUNTERS if counters else FAULTS
    words = ["impl=" + ",".join(f"slow_kernels:{name}" for name in faults), "shape.rows=4096", "shape.columns=8192"]
    done = run(tmp_path, "profile", "-cd", FIXTURES, "kernel=toy", *words, *QUICK, f"counters={counters}", "out=P")
    if why := [note for found in done.records for note in found["notes"] if note.startswith("no counters: ")]:
        assert done.code == 0 and all(found["launches"] for found in done.records)
        pytest.skip(why[0])
    assert [name for name, found in done.by_backend.items() if faults[name] not in (found["diagnosis"] or "")] == []
    for found in done.records if counters else ():
        agrees_with_ncu(found, tmp_path / "P")


@pytest.mark.gpu
def test_a_backward_and_a_call_that_no_graph_can_hold(tmp_path, gpu):
    words = ["profile", "-cd", FIXTURES, "kernel=toy", "counters=false", *QUICK]
    done = run(tmp_path, *words, "backend=eager", "impl=knobs:indexed", "mode=fwd,bwd")
    assert done.code == 0
    for found in done.records:
        spills = {launch.get("local_bytes") for launch in found["launches"] if "registers" in launch}
        if (found["backend"], found["mode"]) == ("knobs:indexed", "fwd"):  # it copies from the host's memory
            assert spills == {None} and found["notes"][0].startswith("no spills: ")
        elif found["backend"] == "eager":
            assert spills == {0}


def test_the_slow_kernels_compile_and_only_one_spills():
    pytest.importorskip("cuda.bindings")
    from runner.kernels.common.nvrtc import compile_for_hopper

    report = compile_for_hopper(FIXTURES / "slow_kernels.cu", ())[1]
    assert (report.count(" 0 bytes stack frame"), report.count("256 bytes stack frame")) == (4, 1)
