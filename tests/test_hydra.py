"""The runner as a Hydra application: its settings, sweepers and launchers."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest
import yaml
from harness import FIXTURES, ROOT, TOY, environment, impls, read, run
from hydra import compose, initialize_config_module
from test_planning import column, plan, refusal  # noqa: F401

from runner.cli import main
from runner.launch.master import master_config
from runner.plan.axes import read_axes
from runner.plan.catalog import Catalog
from runner.plan.expand import expand

pytestmark = pytest.mark.slow

HOOKS = """
import json, os
from hydra.experimental.callback import Callback

class Notes(Callback):
    def __init__(self, file):
        self.file = file

    def note(self, *facts):
        with open(self.file, "a") as file:
            print(json.dumps(facts), file=file)

    def on_run_start(self, config, **_): self.note("run", config.kernel.name)
    def on_run_end(self, config, job_return, **_): self.note("ran", job_return.return_value)
    def on_multirun_start(self, config, **_): self.note("multirun", config.hydra.sweep.dir)
    def on_multirun_end(self, config, **_): self.note("end")
    def on_job_start(self, config, **_): self.note("job", config.seed, os.environ.get("GAIN"))
    def on_job_end(self, config, job_return, **_): self.note("done", job_return.status.name)
"""
MINE = """
import logging, os, pathlib
from hydra.utils import get_original_cwd

def scaled(x):
    pathlib.Path("here").write_text(get_original_cwd())
    logging.getLogger("mine").info("called")
    return x * float(os.environ["GAIN"])
"""


@pytest.fixture
def hooked(tmp_path):
    """Overrides for a callback and a function that need their job's settings, and a reader of what the first saw."""
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "mine.py").write_text(MINE)
    words = [f"+hydra.callbacks.notes={{_target_:hooks.Notes,file:'{tmp_path}/notes'}}", "impl=mine.py:scaled"]
    return words, lambda: [json.loads(line) for line in (tmp_path / "notes").read_text().splitlines()]


def saved(path):
    return yaml.safe_load(path.read_text())


def test_each_case_of_a_multirun_is_a_hydra_job(tmp_path, hooked):
    words, notes = hooked
    settings = ["hydra.job.chdir=true", "+hydra.job.env_set.GAIN='${seed}'", "hydra.sweep.subdir='seed_${seed}'"]
    done = run(tmp_path, *TOY, *words, *settings, "seed=2,3", "hydra.mode=MULTIRUN", "hydra.sweep.dir=o/${kernel.name}")
    folder = tmp_path / "o" / "toy"
    assert done.code == 1 and [record["status"] for record in read(folder)] == ["pass", "wrong"]
    assert notes() == [
        ["multirun", str(folder)],
        *(["job", 2, "2"], ["done", "COMPLETED"], ["job", 3, "3"], ["done", "FAILED"]),
        ["end"],
    ]
    assert "seed=2,3" in saved(folder / "multirun.yaml")["hydra"]["overrides"]["task"]
    job = folder / "seed_3"
    assert "seed=3" in saved(job / ".hydra/overrides.yaml") and saved(job / ".hydra/config.yaml")["shape"]["rows"] == 33
    assert (job / "here").read_text() == str(tmp_path) and "called" in (job / "runner.log").read_text()


def test_without_multirun_the_cases_are_one_job(tmp_path, hooked):
    words, notes = hooked
    settings = ["hydra.job.chdir=true", "+hydra.job.env_set.GAIN=2", "hydra.run.dir=o/${shape.name}"]
    done = run(tmp_path, *TOY, *words, *settings, "backend=add")
    folder = tmp_path / "o" / "tiny"
    fastest = min(record["latency_us"] for record in read(folder))
    assert done.code == 0 and notes() == [["run", "toy"], ["job", 0, "2"], ["done", "COMPLETED"], ["ran", fastest]]
    assert "kernel=toy" in saved(folder / ".hydra/overrides.yaml") and (folder / "here").exists()
    assert saved(folder / ".hydra/config.yaml")["shape"] == {"name": "tiny", "rows": 33, "columns": 50}


def test_the_jobs_of_submitit_local_take_turns_on_the_device(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    (tmp_path / "mine.py").write_text(
        "import os, time\ndef logged(x):\n    with open('calls', 'a') as file:\n        print(os.getpid(), file=file)\n"
        "    time.sleep(0.05)\n    return x * 2\n"
    )
    done = run(tmp_path, *TOY, "hydra/launcher=submitit_local", "impl=mine.py:logged", "seed=0,1", "out=sweep", "-m")
    assert done.code == 0 and sorted(record["seed"] for record in done.records) == [0, 1]
    callers = (tmp_path / "calls").read_text().split()
    assert len(set(callers)) == 2 and sum(a != b for a, b in pairwise(callers)) == 1
    assert (tmp_path / "sweep/1/.hydra/config.yaml").exists() and not list(tmp_path.glob("sweep/.jobs-*"))


def test_a_crash_under_joblib_costs_its_own_case(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    done = run(tmp_path, *TOY, "hydra/launcher=joblib", impls("segfaults", "double"), "timer=none", "-m")
    assert done.code == 1 and {name: record["status"] for name, record in done.by_backend.items()} == {
        "segfaults": "crash",
        "double": "pass",
    }


def test_optuna_minimises_the_latency_over_a_knob(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    (tmp_path / "mine.py").write_text(
        "import time\ndef lazy(x, ms):\n    time.sleep(ms / 1000)\n    return x * (2 if ms else 3)\n"
    )
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=12", "hydra.sweeper.sampler.seed=0"]
    done = run(tmp_path, *TOY, "impl=mine.py:lazy", "+backend.ms=choice(0,1,30)", *search, "out=sweep", "-m")
    by_knob = {record["knobs"]["ms"]: record for record in done.records}
    assert len(done.records) == 3 and by_knob[0]["status"] == "wrong" and done.code == 1
    best = saved(tmp_path / "sweep/optimization_results.yaml")
    assert (best["best_params"], best["best_value"]) == ({"+backend.ms": 1}, by_knob[1]["latency_us"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("hydra.sweeper._target_=my.Sweeper -m", "not an installed Hydra sweeper"),
        ("hydra.sweeper.n_trials=3 -m", "unknown key 'hydra.sweeper.n_trials'"),
        ("hydra/sweeper=optuna backend=add", "needs -m"),
        ("hydra/sweeper=optuna -m", "name one backend"),
        ("hydra/launcher=joblib", "needs -m"),
        ("hydra/launcher=submitit_slurm hydra.launcher.nodes=2 -m", "nodes must be 1"),
        ("seed=interval(0,1) -m", "hydra/sweeper=optuna"),
        ("hydra.sweep.dir=o/${shape.name} shape=tiny,wide -m", "hydra.sweep.subdir"),
        ("hydra.sweep.subdir=${nothing} -m", "nothing"),
        ("hydra.job.env_copy=[NOT_SET_ANYWHERE]", "NOT_SET_ANYWHERE"),
        ("+hydra.callbacks.mine._target_=absent.Hook -m", "absent.Hook"),
        ("hydra.searchpath=[file://nowhere]", "not a folder or a package"),
        ("--config-name absent", "unknown config"),
        ("~sead", "did you mean seed?"),
        ("~seed=4", "not set to that"),
        ("shape@other=tiny", "another package"),
        ("-sc install=fish", "Bash"),
    ],
)
def test_what_cannot_work_is_refused(refusal, arguments, words):  # noqa: F811
    assert words in refusal("-cd", FIXTURES, *["kernel=toy"] * (not arguments.startswith("-sc")), *arguments.split())


def test_a_tilde_takes_away_what_an_experiment_sets():
    cases = plan("experiment=toy_sizes", "~shape.rows", "~seed=7", "~dtype", "~backend.repeats")
    assert [(c.head["dims"]["rows"], c.head["seed"], c.head["dtype"], c.head["knobs"]) for c in cases] == [
        (33, 0, "fp32", {})
    ] * 2
    assert plan("experiment=toy_sizes", "~shape")[0].head["dims"] == {"rows": 33, "columns": 50}


def test_a_primary_config_and_a_search_path_of_ones_own(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(
        f"defaults: [config, _self_]\nseed: 5\nhydra:\n  searchpath: [file://{FIXTURES}]\n  mode: MULTIRUN\n"
    )
    assert main(["-cd", str(tmp_path), "--config-name", "mine", "kernel=toy", "shape=tiny,wide", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("seed=5") == 4
    (case,) = plan(f"hydra.searchpath=[file://{FIXTURES}]", "kernel=toy", "backend=add", folders=())
    assert str(FIXTURES) in case.head["command"] and str(FIXTURES) in case.config["search_path"]


def test_resolvers_in_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SEED", "9")
    catalog = Catalog([FIXTURES])
    axes, composed = read_axes(
        catalog, ["kernel=toy", "out=res/${now:%Y}-${dtype.name}", "seed=${oc.env:MY_SEED}"], True
    )
    planned = expand(catalog, axes)
    out = master_config(planned, composed, axes).out
    assert out.startswith("res/2") and out.endswith("-fp32") and column(planned.cases, "seed") == [9, 9]


def test_the_compose_api():
    with initialize_config_module("runner.conf", version_base=None):
        assert compose("config", ["kernel=fmha", "shape=hd128"]).shape.head_dim == 128
        assert compose("runner_backend", ["min_sm=90"]).devices == ["cuda", "cpu"]


def test_tab_completion_in_bash():
    script = f"""
        eval "$({sys.executable} -m runner -sc install=bash)"
        COMP_LINE="{sys.executable} -m runner kernel=fmha kernel.causal=true shape=hd12"; COMP_POINT=${{#COMP_LINE}}
        _kernel_runner; echo "${{COMPREPLY[@]}}"
    """
    out = subprocess.check_output(["bash", "-c", script], env=environment(), text=True)
    assert out.split() == ["shape=hd128", "shape=hd128_4k"]


def test_hydras_own_pages(capsys):
    assert main(["--hydra-help"]) == 0 and "hydra/launcher" in capsys.readouterr().out
    assert main(["--info", "plugins"]) == 0 and "PlanSweeper" in capsys.readouterr().out
    assert "HYDRA_FULL_ERROR" not in os.environ


def test_cases_keep_the_ids_that_they_were_stored_under():
    for record in read(ROOT / "tests/stored/format_1"):
        assert [case.id for case in plan("kernel=toy", f"impl={record['impl']}")] == [record["id"]]


def test_no_private_part_of_hydra_is_imported():
    sources = [*ROOT.glob("runner/**/*.py"), *ROOT.glob("hydra_plugins/**/*.py")]
    assert sources and not [path for path in sources if "hydra._internal" in path.read_text()]
