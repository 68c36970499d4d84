"""wandb's own settings decide where runs go, and each record arrives once or is reported as unsent."""

import json
import subprocess
import sys

import pytest
import wandb
from click.testing import CliRunner
from harness import environment
from made_up import record, store
from wandb.cli.cli import cli
from wandb_mock import Server

from runner.cli import main
from runner.errors import UsageError
from runner.tracking.account import Destination, check_settings
from runner.tracking.publisher import Publisher
from runner.tracking.runs import run_id

pytestmark = pytest.mark.slow

AUTO = {"mode": "auto", "project": None, "entity": None}
KEY = "0" * 40
RECORDS = [record(size=size) for size in (1, 2, 3)]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    wandb.teardown()  # which makes it read its settings anew
    yield
    wandb.teardown()


@pytest.fixture
def server(monkeypatch):
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    yield server
    server.shutdown()


def wandb_command(*words):
    assert CliRunner().invoke(cli, words).exit_code == 0
    wandb.teardown()


def steps(server):
    """How many times each size has arrived."""
    cases = [run for run in server.runs.values() if run.get("jobType") == "case"]
    return {json.loads(run["config"])["dim_n"]["value"]: len(run.get("wandb-history.jsonl", ())) for run in cases}


def test_a_login_is_seen_and_so_is_wandb_offline(server, tmp_path, monkeypatch):
    (tmp_path / "WANDB_CONFIG_DIR").mkdir()
    (tmp_path / "WANDB_CONFIG_DIR" / "settings").write_text(f"[default]\nbase_url = {server.url}\n")
    monkeypatch.delenv("WANDB_API_KEY")
    monkeypatch.delenv("WANDB_BASE_URL")
    assert check_settings(AUTO) == Destination("offline", server.url)
    with pytest.raises(UsageError, match="wandb login"):
        check_settings(AUTO | {"mode": "online"})
    wandb_command("login", "--no-verify", KEY)
    assert check_settings(AUTO) == Destination("online", server.url)
    wandb_command("disabled")
    assert check_settings(AUTO).mode == "disabled"
    wandb_command("offline")
    assert check_settings(AUTO | {"mode": "online"}).mode == "online"


def test_after_wandb_offline_nothing_is_uploaded(server, tmp_path):
    wandb_command("offline")
    store(folder := tmp_path / "my sweep", RECORDS[0])
    with Publisher(folder, AUTO) as publisher:
        assert (
            publisher.finish()
            == f"W&B: offline; 1 of 1 records unsent; `python -m runner publish '{folder}'` sends them."
        )
    assert not server.runs and len(list(folder.glob("wandb/offline-run-*"))) == 2


def test_a_key_is_found_under_whichever_name_wandb_gives_the_host(tmp_path, monkeypatch):
    """The public service has two names. Here loopback has."""
    (tmp_path / "NETRC").write_text(f"machine localhost:9\n  login user\n  password {KEY}\n")
    assert check_settings(AUTO).mode == "offline"
    monkeypatch.setattr("wandb.sdk.lib.urls.forge_upstream_url", lambda url: "http://localhost:9")
    assert check_settings(AUTO).mode == "online"


def test_names_come_from_the_command_then_the_sweep_then_wandb(tmp_path):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb" / "settings").write_text("[default]\nentity = lab\nproject = filed\n")
    (tmp_path / "sweep.json").write_text('{"wandb": {"project": "stored"}}')
    found = [check_settings(AUTO), check_settings(AUTO, tmp_path), check_settings(AUTO | {"project": 7}, tmp_path)]
    assert [(to.entity, to.project) for to in found] == [("lab", "filed"), ("lab", "stored"), ("lab", "7")]


@pytest.mark.parametrize(
    ("settings", "variables", "words"),
    [
        ({"project": "team/mine"}, {}, "Invalid project name 'team/mine'"),
        ({"project": "x" * 129, "mode": "offline"}, {}, "128 characters"),
        ({}, {"WANDB_PROJECT": "a:b"}, "Invalid project name 'a:b'"),
        ({}, {"WANDB_MODE": "ofline"}, "mode Input should be"),
        ({}, {"WANDB_API_KEY": "short"}, "WANDB_API_KEY invalid"),
    ],
)
def test_bad_settings_are_refused_in_one_line(monkeypatch, settings, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=words) as caught:
        check_settings(AUTO | settings)
    assert "\n" not in str(caught.value)


def test_a_sweep_without_wandb_does_not_import_it():
    code = f"""
import pathlib, sys
from runner.tracking.publisher import Publisher

for mode in "disabled", "auto":
    with Publisher(pathlib.Path(), {AUTO} | dict(mode=mode)) as publisher:
        assert publisher.finish() == "" and not sys.modules.keys() & {{"wandb", "torch"}}
"""
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)


def test_records_from_before_an_interruption_arrive_once(server, tmp_path, capsys):
    store(folder := tmp_path / "sweep", *RECORDS[:2])
    with pytest.raises(KeyboardInterrupt), Publisher(folder, AUTO):
        raise KeyboardInterrupt
    assert f"2 of 2 records unsent; `python -m runner publish {folder}`" in capsys.readouterr().err
    with Publisher(folder, AUTO) as publisher:
        store(folder, *RECORDS)
        for stored in RECORDS[1:]:
            publisher.send(stored)
        assert publisher.finish() == f"W&B: {server.url}/team/kernel-runner"
    assert steps(server) == {1: 1, 2: 1, 3: 1} and len(server.runs) == 4
    server.runs.clear()
    with Publisher(folder, AUTO) as publisher:
        assert publisher.finish() == "" and not server.runs


def test_what_the_server_refuses_is_reported_and_sent_later(server, tmp_path, capsys):
    store(folder := tmp_path / "sweep", *RECORDS)
    server.refusals = {f"{run_id(RECORDS[1])}/file_stream": 400}
    with Publisher(folder, AUTO) as publisher:
        line = publisher.finish()
    assert "answered HTTP 400" in line and "2 of 3 records unsent" in line
    server.refusals = {f"{run_id(RECORDS[1])}/file_stream": 400, ".table.json'": 400}
    assert main(["publish", str(folder)]) == 1 and "took 1 of 3 runs" in capsys.readouterr().err
    assert steps(server) == {1: 1, 2: 0, 3: 1} and not any(name.endswith(".table.json") for name in server.files)
    server.refusals = {}
    assert main(["publish", str(folder)]) == 0 and "2 runs sent, 2 sent before" in capsys.readouterr().out
    assert steps(server) == {1: 1, 2: 1, 3: 1} and any(name.endswith(".table.json") for name in server.files)


@pytest.mark.parametrize("request_", ["upsertBucket", "file_stream"])
def test_a_rate_limit_is_named(server, tmp_path, capsys, request_):
    server.refusals = {request_: 429}
    assert main(["publish", store(tmp_path / "sweep", *RECORDS), "--timeout", "1.5"]) == 1
    assert "limiting the rate of requests (HTTP 429)" in capsys.readouterr().err


def test_a_deleted_run_is_sent_under_a_new_id(server, tmp_path, capsys):
    first, second, third = map(run_id, RECORDS)
    server.deleted = {first: 409, f"{first}-1": 409, second: 410}
    assert main(["publish", store(tmp_path / "sweep", *RECORDS), "--timeout", "2"]) == 0
    assert "2 had been deleted there" in capsys.readouterr().out
    assert list(server.runs)[:3] == [f"{first}-2", f"{second}-1", third] and steps(server) == {1: 1, 2: 1, 3: 1}
