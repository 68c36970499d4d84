"""The real client, offline and against a mock on loopback."""

import json
import shutil
import subprocess
import sys

import made_up
import pytest
from harness import TOY, impls, run
from wandb_mock import Server

from runner.tracking.runs import case_run

pytestmark = pytest.mark.slow
SWEEP = [*TOY, impls("double", "segfaults"), "-m", "out=sweep"]


@pytest.fixture
def server():
    server = Server()
    yield server
    server.released.set()
    server.shutdown()


@pytest.fixture
def home(tmp_path):
    return {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")} | {
        "WANDB_MODE": "online"
    }


@pytest.fixture
def account(server, home):
    return home | {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40}


def offline_runs(folder):
    read = [sys.executable, "-m", "wandb", "leet", "summary"]
    return [json.loads(subprocess.check_output([*read, path])) for path in sorted(folder.glob("wandb/offline-run-*"))]


def check_server(server, records):
    cases = [run for run in server.runs.values() if run["jobType"] == "case"]
    for sent, record in zip(cases, records, strict=True):
        config = {key: item["value"] for key, item in json.loads(sent["config"]).items() if key != "_wandb"}
        (step,) = sent["wandb-history.jsonl"]
        assert (config["backend"], config["dim_rows"], sent["groupName"]) == (record["backend"], 33, record["sweep"])
        assert not any(isinstance(value, dict | list) for value in config.values())
        assert (step["status"], step.get("latency_us")) == (record["status"], record["latency_us"])
        assert sent["exitcode"] == (record["status"] != "pass")
    (table,) = (json.loads(data) for path, data in server.files.items() if path.endswith(".table.json"))
    assert [row[table["columns"].index("status")] for row in table["data"]] == [record["status"] for record in records]
    assert len(server.runs) == len(records) + 1


def test_without_a_key_runs_are_offline_and_can_be_published_from_elsewhere(tmp_path, server, home, account):
    done = run(tmp_path, *SWEEP, "wandb.project=mine", **home)
    records = done.records
    assert "W&B: offline" in done.out
    runs = offline_runs(tmp_path / "sweep")
    by_status = {run["summary"].get("status"): run for run in runs}
    assert by_status["pass"]["summary"]["latency_us"] == records[0]["latency_us"]
    assert (by_status["pass"]["state"], by_status["crash"]["state"]) == ("finished", "failed")
    assert by_status[None]["summary"]["cases"] == 2 and len(runs) == 3

    assert run(tmp_path, "publish", "sweep", **home).code == 2
    for copy in ("first", "second"):  # two machines, neither of which knows of the other
        shutil.copytree(tmp_path / "sweep", tmp_path / copy, ignore=shutil.ignore_patterns("wandb"))
        assert "3 runs sent" in run(tmp_path, "publish", copy, **account).out
        check_server(server, records)
    assert {sent["project"] for sent in server.runs.values()} == {"mine"}


def test_with_a_key_runs_are_online(tmp_path, server, account):
    done = run(tmp_path, *SWEEP, **account)
    check_server(server, done.records)
    assert f"W&B: {server.url}/team/kernel-runner" in done.out
    assert "0 runs sent, 3 sent before" in run(tmp_path, "publish", "sweep", **account).out


@pytest.mark.parametrize("finished", [0, 1])
def test_a_dead_server_loses_nothing(tmp_path, server, account, finished):
    server.dies_after = finished
    done = run(tmp_path, *SWEEP, **account)
    assert len(done.records) == 2 and "W&B: offline (" in done.out
    assert len(list(tmp_path.glob("sweep/wandb/offline-run-*"))) == 3 - finished
    failed = run(tmp_path, "publish", "sweep", "--timeout", "1", **account)
    assert failed.code == 1 and "publish again" in failed.err
    server.dies_after = None
    assert run(tmp_path, "publish", "sweep", **account).code == 0
    check_server(server, done.records)


def test_dashboard(tmp_path, server, home, account):
    pytest.importorskip("wandb_workspaces")
    assert run(tmp_path, "dashboard", **home).code == 2
    done = run(tmp_path, "dashboard", "--project", "mine", **account)
    assert done.code == 0 and "/team/mine?nw=" in done.out
    (view,) = server.views
    sections = json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == [
        "Is anything wrong?",
        "Who wins against whom?",
        "How does it scale?",
        "Can I trust the numbers?",
        "History",
    ]
    assert all(word in view["spec"] for word in ("latency_us", "speedup", "peak_mib", "rel_l2", "case_at_commit.value"))
    sent = case_run(made_up.record(200, flags=["disturbed"]))
    plotted = ("lost", "doubtful", "matchup", "flags", "latency_interval", "moved_mb", "flop_per_byte")
    assert all(name in view["spec"] for name in plotted)
    assert [(sent.config | sent.metrics)[name] for name in plotted] == pytest.approx(
        [1, 1, "op s bf16 ours n=64 against peer", "disturbed", 0.01, 0.9, 64 / 0.9]
    )
