"""`python -m runner tune`, and `tuned=DIR`."""

import json
import math
import shlex
import signal

import pytest
import yaml
from harness import FIXTURES, TOY, finish, read, run, start, wait_until
from in_process import planned

from runner.cli import main
from runner.errors import UsageError
from runner.measure.device import describe
from runner.measure.trial import verdict
from runner.tracking.runs import summary_run
from runner.tuning.search import Search


def one_search(test):
    return pytest.mark.slow(pytest.mark.xdist_group("tune")(test))


def plan(*words, task="tune"):
    return planned(*words, folders=[FIXTURES], task=task)


def winners(folder):
    return yaml.safe_load((folder / "tuned.yaml").read_text())["winners"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    words = ["kernel.reference=knobs.doubled", "impl=knobs:mixed", "+backend.block=1,2,4,16,64,128"]
    return run(tmp_path_factory.mktemp("mixed"), "tune", *TOY, *words, "+backend.style=bold", "out=T")


@one_search
def test_the_fastest_right_config_wins_and_a_wrong_one_fails_the_command(mixed):
    *candidates, search = mixed.records
    statuses = {record["knobs"]["block"]: record["status"] for record in candidates}
    assert statuses == {1: "wrong", 2: "pass", 4: "pass", 16: "pass", 64: "unsupported", 128: "crash"}
    assert (search["status"], search["knobs"], mixed.code) == ("pass", {"block": 2, "style": "bold"}, 1)
    assert 1 < search["speedup_low"] <= search["speedup"] <= search["speedup_high"]
    assert "WRONG: block=1: " in mixed.out and "1 unsupported: RuntimeError: does not compile" in mixed.out
    assert [entry["knobs"] for entry in winners(mixed.cwd / "T")] == [search["knobs"]]


@one_search
def test_candidates_share_one_oracle(mixed):
    assert len(set((mixed.cwd / "oracles").read_text().split())) == 1


@one_search
def test_the_commands_of_a_search_and_of_a_candidate_give_the_same_cases(mixed):
    first, *_, search = mixed.records
    (case,) = plan(*shlex.split(first["command"])[3:-2], task="measure")
    assert case.head["knobs"] == first["knobs"]
    (case,) = plan(*shlex.split(search["command"])[4:-2])
    assert (case.id, case.config["space"]["knobs"]) == (search["id"], search["tuning"]["space"])


@one_search
def test_wandb_gets_each_latency_against_its_knob(mixed):
    (rows,) = summary_run(mixed.records).knobs.values()
    timed = {record["knobs"]["block"]: record["latency_us"] for record in mixed.records[:-1] if record["latency_us"]}
    assert {value: latency for value, latency, _ in rows} == timed


@one_search
def test_tuned_applies_each_shapes_winner_and_yields_to_a_typed_knob(mixed, tmp_path):
    words = ["impl=knobs:mixed", "shape=tiny,wide", "+backend.style=thin", "baseline=none", "-m"]
    tiny, wide = run(tmp_path, *TOY, *words, f"tuned={mixed.cwd / 'T'}").records
    assert (tiny["knobs"], wide["knobs"]) == ({"block": 2, "style": "thin"}, {"style": "thin"})
    assert tiny["latency_us"] < 40_000 < wide["latency_us"]  # the default block sleeps for that long
    assert "no winner for this case" in wide["notes"][0]


@pytest.mark.slow
def test_a_folder_from_another_device_is_refused(tmp_path):
    entry = {"device": "NVIDIA B200", "kernel": "toy", "backend": "add", "dtype": "fp32", "mode": "fwd"}
    (tmp_path / "tuned.yaml").write_text(json.dumps({"winners": [entry | {"shape": "rows=1", "knobs": {}}]}))
    done = run(tmp_path, *TOY, "tuned=.")
    assert done.code == 2 and "was tuned on NVIDIA B200, and this is" in done.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "no tuned.yaml there"),
        ("winners: 3", "winners must be a list"),
        ("winners: [{kernel: toy}]", "a winner has no device"),
        ("winners: []", "no winner for any backend"),
        ("winners: [\n", "tuned.yaml:2"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, text, words):
    if text:
        (tmp_path / "tuned.yaml").write_text(text)
    with pytest.raises(UsageError, match=words):
        plan("kernel=toy", f"tuned={tmp_path}", task="measure")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_winner_follows_its_sizes_and_not_the_shapes_name(tmp_path, encoding):
    entry = {"device": "X", "kernel": "toy", "backend": "add", "dtype": "fp32", "mode": "fwd"}
    text = yaml.safe_dump({"winners": [entry | {"shape": "columns=50 rows=8", "knobs": {"repeats": 3}}]})
    (tmp_path / "tuned.yaml").write_text(text, encoding, newline="\r\n")
    words = ["kernel=toy", "backend=add", "shape=wide", "shape.columns=50,52", "dtype=fp32,bf16", f"tuned={tmp_path}"]
    found = [case.config["winners"]["X"] for case in plan(*words, task="measure")]
    assert found == [{"repeats": 3}, None, None, None]


def test_the_space_is_the_swept_knobs_or_the_declared_one():
    (declared,) = plan("kernel=toy")
    assert (declared.head["backend"], declared.config["space"]["knobs"]) == ("add", {"repeats": [1, 200]})
    tiny, wide = plan("kernel=toy", "shape=tiny,wide", "backend.repeats=range(1,4)")
    assert tiny.config["space"]["knobs"] == wide.config["space"]["knobs"] == {"repeats": [1, 2, 3]}
    (huge,) = plan("kernel=toy", "impl=knobs:bowl", "+backend.a=range(9999)", "+backend.b=range(9999)")
    assert huge.config["space"]["budget"] == 60


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("backend=eager", "the space of eager is empty"),
        ("backend=add backend.repeats=2", "the space of add is empty"),
        ("impl=knobs:bowl", "as in +backend.NAME="),
        ("backend.repeat=1,2", "did you mean backend.repeats?"),
        ("backend.space.repeats=3", "must be a list"),
        ("timer=none", "cannot have timer=none"),
        ("baseline=eager", "own defaults"),
        ("budget=0", "above 0"),
        ("in_process=true", "processes of its own"),
        ("tuned=T", "does not take tuned="),
    ],
)
def test_a_bad_search_is_refused_in_a_line(words, said, capsys):
    assert main(["tune", *TOY, *words.split()]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.slow
def test_a_budget_too_short_for_one_candidate(tmp_path):
    done = run(tmp_path, "tune", *TOY, "budget=0.0001", "out=T")
    assert done.code == 1 and "ended before one candidate was measured" in done.out
    assert not (tmp_path / "T" / "tuned.yaml").exists()


@pytest.mark.slow
def test_the_defaults_win_if_every_config_is_slower(tmp_path):
    done = run(tmp_path, "tune", *TOY, "impl=knobs:mixed", "+backend.block=20,24", "out=T")
    assert done.code == 0 and "its defaults are faster" in done.out
    assert winners(tmp_path / "T")[0]["knobs"] == {}


@pytest.mark.slow
def test_ctrl_c_keeps_the_best_so_far_and_resuming_goes_on_from_it(tmp_path):
    words = ["tune", *TOY, "impl=knobs:held", "+backend.block=30,12,4", "compile_workers=0", "out=T"]
    (tmp_path / "hold").touch()
    process = start(tmp_path, *words)
    wait_until(lambda: (tmp_path / "calls").exists() and "4" in (tmp_path / "calls").read_text().split())
    process.send_signal(signal.SIGINT)
    stopped = finish(process, tmp_path)
    assert stopped.code == 130 and "the best so far is block=12" in stopped.out
    assert winners(tmp_path / "T")[0]["knobs"] == {"block": 12}

    for name in ("hold", "calls"):
        (tmp_path / name).unlink()
    assert run(tmp_path, *words, "resume=true").code == 0
    assert winners(tmp_path / "T")[0]["knobs"] == {"block": 4}
    assert "30" not in (tmp_path / "calls").read_text().split()

    words[words.index("+backend.block=30,12,4")] += ",0"
    assert run(tmp_path, *words, "resume=true").code == 0
    assert [record["knobs"]["block"] for record in read(tmp_path / "T")] == [30, 12, 4, 0, 0]


@pytest.mark.slow
def test_a_search_runs_through_another_launcher_and_is_logged(tmp_path):
    done = run(tmp_path, "tune", *TOY, "hydra/launcher=joblib", "out=T", WANDB_MODE="offline")
    assert done.code == 0 and [record["task"] for record in done.records] == ["candidate", "candidate", "tune"]
    assert winners(tmp_path / "T")[0]["knobs"] == {"repeats": 1}
    (plot,) = (tmp_path / "T").glob("wandb/offline-run-*/files/media/table/tuning/repeats*.table.json")
    assert sorted(row[0] for row in json.loads(plot.read_text())["data"]) == [1, 200]


def searched(space, latency, count):
    search, tried = Search(space, seed=0), []
    while len(tried) < count and (knobs := search.ask()):
        search.tell(knobs, {"status": "pass", "latency_us": latency(**knobs)})
        tried.append(knobs)
    return tried


def test_a_large_space_is_searched_better_than_by_chance():
    def latency(a, b, c):
        return math.hypot(1, a - 17, b - 4, 3 * (c != "fused"))

    tried = searched({"a": list(range(30)), "b": list(range(30)), "c": ["plain", "fused", None]}, latency, 80)
    assert sum(latency(**knobs) < 4 for knobs in tried) > 15  # chance would give 2


def test_the_neighbours_of_a_fast_config_are_tried_soon():
    """The best is next to the second best, and both are far from everything else that is good."""

    def latency(a, b):
        return {(6, 6): 1, (6, 7): 2}.get((a, b), 10 + a + b)

    search, tried = Search({"a": list(range(8)), "b": list(range(8))}, seed=0), []
    search.tell({"a": 6, "b": 7}, {"status": "pass", "latency_us": 2})
    while {"a": 6, "b": 6} not in tried:
        tried.append(knobs := search.ask())
        search.tell(knobs, {"status": "pass", "latency_us": latency(**knobs)})
    assert len(tried) < 25


@pytest.mark.parametrize("side", [3, 7])
def test_with_time_enough_every_config_is_tried_once(side):
    tried = searched({"a": list(range(side)), "b": [[x] for x in range(side)]}, lambda a, b: 1 + a, 1000)
    assert len(tried) == len(set(map(str, tried))) == side * side


def test_a_triton_config_that_does_not_fit_is_unsupported_in_any_sweep():
    triton = pytest.importorskip("triton")
    assert verdict(triton.OutOfResources(300_000, 232_448, "shared memory"), "setup")[0] == "unsupported"


@pytest.mark.gpu
def test_on_a_gpu_a_fault_of_the_device_costs_one_candidate(tmp_path, gpu):
    words = ["impl=knobs:indexed", "+backend.place=1099511627776,0,1", "device=cuda", "out=T"]
    *candidates, search = run(tmp_path, "tune", *(word for word in TOY if word != "device=cpu"), *words).records
    assert {record["knobs"]["place"]: record["status"] for record in candidates} == {
        2**40: "error",
        0: "pass",
        1: "pass",
    }
    assert search["status"] == "pass" and winners(tmp_path / "T")[0]["device"] == describe(gpu)["gpu"]
