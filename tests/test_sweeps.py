"""The whole command on this machine: isolation, records, the table, and losing nothing."""

import json
import os
import shlex
import shutil
import signal
import sys

import pytest
import torch
from harness import FIXTURES, QUICK, ROOT, TOY, finish, impls, is_alive, read, run, start, wait_until

pytestmark = pytest.mark.slow
FAULTS = {
    "triple": "wrong",
    "raises": "error",
    "refuses": "unsupported",
    "segfaults": "crash",
    "exits": "crash",
    "vanishes": "crash",
    "kills_the_server": "crash",
    "hoards": "oom",
    "hangs": "timeout",
    "double": "pass",
}
DESIGNED_FIELDS = """schema kernel shape dims dtype backend mode status reason latency_us wall_us baseline speedup
speedup_low speedup_high peak_mib max_abs max_rel rel_l2 cosine tflops gbps roofline setup_s env command""".split()  # noqa: SIM905


def pids(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def test_each_fault_costs_its_own_case(tmp_path):
    done = run(tmp_path, *TOY, impls(*FAULTS), "timeout=8", "-m", "out=sweep")
    records = done.by_backend
    assert done.code == 1 and {name: record["status"] for name, record in records.items()} == FAULTS
    assert not any(map(is_alive, pids(tmp_path)))
    assert "SIGSEGV" in records["segfaults"]["reason"] and records["hangs"]["reason"].startswith("setup: ")
    assert "in hangs" in (tmp_path / "sweep" / records["hangs"]["log"]).read_text()
    assert (tmp_path / "sweep" / records["triple"]["error_map"]).read_bytes().startswith(b"\x89PNG")
    for name, record in records.items():
        assert set(DESIGNED_FIELDS) <= record.keys()
        assert (record["speedup"] is None) == (record["latency_us"] is None) == (name != "double")
        failure_lines = [line for line in done.out.splitlines() if f"sweep/{record['log']}" in line]
        assert len(failure_lines) == (FAULTS[name] not in ("pass", "unsupported"))
    assert "<b>no</b> [red]such[/red] thing" in done.out and "Traceback" not in done.out + done.err
    assert all(len(line) <= 100 for line in done.out.split("\n\n")[1].splitlines())

    again = run(tmp_path, *shlex.split(records["triple"]["command"])[3:], "out=again")
    assert again.code == 1 and read(tmp_path / "again")[0]["reason"] == records["triple"]["reason"]


def test_a_record_is_complete_and_consistent(tmp_path):
    done = run(tmp_path, *TOY, "-m", "trace=true")
    eager, add = done.records
    assert done.code == 0 and not [key for key in DESIGNED_FIELDS if add[key] is None and key != "reason"]
    assert (eager["baseline"], eager["speedup"], add["baseline"]) == ("eager", 1, "eager")
    assert add["gbps"] == pytest.approx(2 * 33 * 50 * 4 / add["latency_us"] / 1e3)
    shares = add["gbps"] / add["env"]["copy_gbps"], add["tflops"] / add["env"]["matmul_tflops"]["float32"]
    assert add["roofline"] == pytest.approx(max(shares))
    assert add["peak_mib"] * 2**20 == 33 * 50 * 4 and add["metrics"] == {"elements": 1650}
    (folder,) = (tmp_path / "outputs").iterdir()
    assert any(
        event.get("name") == "aten::add" for event in json.loads((folder / add["trace"]).read_text())["traceEvents"]
    )


def test_a_baseline_that_crashes_costs_nobody_else(tmp_path):
    done = run(tmp_path, *TOY, "-m", "kernel.backends.eager._target_=toy.segfaults", "kernel.baselines=[eager,add]")
    eager, add = done.records
    assert (eager["status"], add["status"], add["baseline"]) == ("crash", "pass", "add")
    assert "baseline eager ended in crash" in add["notes"][0]


def test_a_missing_package_is_unsupported_with_its_install_command(tmp_path):
    done = run(tmp_path, *TOY, "backend=add", "backend.requires=[absent]", "backend.install='pip install it'")
    assert done.code == 1  # nothing could run
    assert done.records[0]["status"] == "unsupported" and "pip install it" in done.out


def test_a_shape_too_large_is_refused_unallocated(tmp_path):
    for extra in ([], ["kernel.cost=null"]):
        done = run(tmp_path, *TOY, "backend=add", "shape.rows=100000000000,4", "-m", f"out={len(extra)}", *extra)
        huge, small = read(tmp_path / str(len(extra)))
        assert (done.code, huge["status"], small["status"]) == (1, "oom", "pass") and "too large" in huge["reason"]


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("shape.columns=7", "columns must be even"),
        ("impl=toy:dubble", "did you mean double?"),
        ("impl=no_such_module:f", "no module named 'no_such_module'"),
        ("kernel.reference._target_=toy.duble", "did you mean double?"),
        ("timer=cupti", "timer=wall"),
    ],
)
def test_what_only_the_code_can_refuse_still_stops_everything(tmp_path, argument, words):
    done = run(tmp_path, *TOY, argument)
    assert done.code == 2 and words in done.err and len(done.err.splitlines()) == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_stopped_sweep_keeps_its_cases_and_leaves_no_process(tmp_path, number):
    process = start(tmp_path, *TOY, impls("double", "hangs"), "-m", "out=sweep")
    wait_until((tmp_path / "pids").exists)
    os.killpg(process.pid, number)
    done = finish(process, tmp_path)
    wait_until(lambda: not any(map(is_alive, pids(tmp_path))), 10)
    assert [record["status"] for record in done.records] == ["pass"] and "Traceback" not in done.err
    assert number == signal.SIGKILL or (done.code == 130 and "resume=true" in done.err)


def test_a_full_disk_keeps_finished_cases_whole(tmp_path):
    arguments = [*TOY, "backend=add", "seed=range(8)", "-m", "out=sweep"]
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    limited = f"import os, resource, sys; {limit}; os.execv(sys.argv[1], sys.argv[1:])"
    done = finish(
        start(tmp_path, *arguments, prefix=[sys.executable, "-c", limited], PYTHONDONTWRITEBYTECODE="1"), tmp_path
    )
    kept = done.records
    assert done.code == 1 and 0 < len(kept) < 8 and "cannot write" in done.err and "Traceback" not in done.err
    done = run(tmp_path, *arguments, "resume=true")
    assert done.code == 0 and len(done.records) == 8 and done.records[: len(kept)] == kept


def test_resume_reruns_what_is_missing_failed_or_changed(tmp_path):
    (tmp_path / "helper.py").write_text("FACTOR = 2\n")
    (tmp_path / "mine.py").write_text("import helper\ndef scaled(x):\n    return x * helper.FACTOR\n")
    sweep = [*TOY, "-m", "out=sweep", "impl=mine.py:scaled,toy:triple"]

    def rerun(*extra, **environ):
        before = {name: record["finished"] for name, record in stored.items()}
        done = run(tmp_path, *sweep, *extra, "resume=true", **environ)
        assert len(done.records) == len(done.by_backend)
        stored.update(done.by_backend)
        return {name for name, record in stored.items() if record["finished"] != before.get(name)}

    stored = run(tmp_path, *sweep, "backend=eager").by_backend
    text = (tmp_path / "sweep/results.jsonl").read_text()
    refused = run(tmp_path, *sweep)
    assert refused.code == 2 and "resume=true" in refused.err and (tmp_path / "sweep/results.jsonl").read_text() == text

    (tmp_path / "sweep/results.jsonl").write_text(text + '{"schema": 1, "id": "cut of')
    assert rerun("backend=eager,add") == {"add", "triple"}
    (tmp_path / "helper.py").write_text("FACTOR = 2.0\n")
    assert rerun("backend=eager,add") == {"scaled", "triple"}
    assert rerun("backend=eager", "sampling.precision=0.5") == {"eager", "scaled", "triple"}
    (tmp_path / "newcomer-1.0.dist-info").mkdir()
    assert rerun("backend=eager", "sampling.precision=0.5") == {"eager", "scaled", "triple"}
    assert len((tmp_path / "sweep/superseded.jsonl").read_text().splitlines()) == 9


def test_resume_keeps_a_case_that_made_triton_build_its_launcher(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pathlib, sys, types\n"
        "built = pathlib.Path(__file__).with_name('__triton_launcher.cpython-312-x86_64-linux-gnu.so')\n"
        "built.touch()\n"
        "sys.modules['__triton_launcher'] = module = types.ModuleType('__triton_launcher')\n"
        "module.__file__ = str(built)\n"
        "def doubled(x):\n    return x * 2\n"
    )
    sweep = [*TOY, "out=sweep", "impl=mine.py:doubled"]
    (first,) = run(tmp_path, *sweep).records
    assert first["status"] == "pass"
    assert run(tmp_path, *sweep, "resume=true").records == [first]


def test_sweeps_started_together_never_share_a_folder(tmp_path):
    processes = [start(tmp_path, *TOY, "backend=add") for _ in range(2)]
    assert [finish(process, tmp_path).code for process in processes] == [0, 0]
    assert [len(read(folder)) for folder in (tmp_path / "outputs").iterdir()] == [1, 1]

    (tmp_path / "hold").touch()
    first = start(tmp_path, *TOY, impls("waits"), "out=same")
    wait_until((tmp_path / "waiting").exists)
    second = run(tmp_path, *TOY, "out=same", "resume=true")
    (tmp_path / "hold").unlink()
    assert (second.code, finish(first, tmp_path).code) == (2, 0) and "another sweep" in second.err


def test_in_process_runs_in_the_commands_own_process(tmp_path):
    process = start(tmp_path, *TOY, impls("tells"), "in_process=true", "timer=none")
    done = finish(process, tmp_path)
    assert done.code == 0 and f"pid {process.pid}" in done.out and done.records[0]["latency_us"] is None
    assert "in raises" in run(tmp_path, *TOY, impls("raises"), "in_process=true").err


@pytest.mark.skipif(torch.cuda.is_available(), reason="pretends to have two GPUs")
def test_several_gpus_share_the_shapes_but_never_split_one(tmp_path):
    sweep = [argument for argument in TOY if argument != "device=cpu"]
    tells = ["kernel.backends.eager._target_=toy.tells", "backend=eager", impls("tells")]
    done = run(
        tmp_path, *sweep, *tells, "shape.rows=range(1,9)", "gpus=all", "-m", "out=sweep", CUDA_VISIBLE_DEVICES="3,5"
    )
    seen = {(r["dims"]["rows"], (tmp_path / "sweep" / r["log"]).read_text().split("gpus ")[1][0]) for r in done.records}
    assert done.code == 0 and len(done.records) == 16
    assert len(seen) == 8 and {gpu for _, gpu in seen} == {"3", "5"}


@pytest.mark.gpu
def test_a_fault_on_the_device_costs_its_own_case(tmp_path):
    sweep = [argument for argument in TOY if argument != "device=cpu"]
    done = run(tmp_path, *sweep, impls("faults_the_device", "hoards", "double"), "-m", "trace=true")
    assert [record["status"] for record in done.records] == ["error", "oom", "pass"]
    env = done.records[-1]["env"]
    assert env["timer"] == "cupti" and env["gpu"] and env["driver"] and env["copy_gbps"]


def test_list(tmp_path):
    done = run(tmp_path, "list", "--config-dir", FIXTURES)
    assert done.code == 0 and "toy_sizes" in done.out and "runs here; knobs: repeats" in done.out


def test_the_example_in_the_docs(tmp_path):
    example = shutil.copytree(ROOT / "examples" / "softmax", tmp_path / "mine")
    done = run(tmp_path, "--config-dir", example, "experiment=softmax_widths", "recipe=usual,strided", "-m", *QUICK)
    assert done.code == 0 and [record["status"] for record in done.records] == ["pass"] * 12
    page = (ROOT / "docs" / "extending.md").read_text()
    assert (example / "kernel" / "softmax.yaml").read_text() in page
