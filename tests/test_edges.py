"""`python -m runner check` finds faults that one shape hides, and prints commands that repeat them."""

import shlex

import pytest
from harness import FIXTURES, run

pytestmark = pytest.mark.slow
CHECK = ["check", "--config-dir", FIXTURES / "edges", "kernel=norm", "device=cpu", "budget=120"]
FAULTS = {
    "one_tile": ("wrong", {"shape.rows=1", "shape.columns=102"}),
    "no_eps": ("wrong", {"recipe.scale=0.0009765625"}),
    "never_centres": ("wrong", {"kernel.centred=true"}),
    "needs_alignment": ("wrong", {"recipe.offset=1"}),
    "clips_spikes": ("wrong", {"+recipe.spike=1000.0"}),
    "crashes_on_one_row": ("crash", {"shape.rows=1", "shape.columns=2"}),
}


def impls(*names):
    return "impl=" + ",".join(f"edge_faults:{name}" for name in names)


def smallest(record):
    (note,) = (note for note in record["notes"] if note.startswith("the smallest"))
    return shlex.split(note.partition(": ")[2])[3:]


@pytest.fixture(scope="module")
def forward(tmp_path_factory):
    return run(tmp_path_factory.mktemp("edges"), *CHECK, impls(*FAULTS, "norm", "refuses_one_row"))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_shrunk(forward, name):
    record, (status, words) = forward.by_backend[name], FAULTS[name]
    assert (forward.code, record["status"]) == (1, status)
    assert words <= set(smallest(record))


def test_a_right_function_passes_every_kind_of_edge(forward):
    record = forward.by_backend["norm"]
    assert (record["status"], record["flags"], record["latency_us"]) == ("pass", [], None)
    expected = {"spikes", "odd addresses", "recipe=strided", "kernel.eps=0.25", "shape.rows=127", "shape.columns=130"}
    assert expected <= {edge["name"] for edge in record["edges"]}


def test_a_refusal_is_listed(forward):
    record = forward.by_backend["refuses_one_row"]
    assert record["status"] == "pass" and "unsupported at shape.rows=1" in forward.out


def test_the_printed_command_fails(forward, tmp_path):
    assert run(tmp_path, *smallest(forward.by_backend["clips_spikes"])).records[0]["status"] == "wrong"


def test_faults_of_a_backward(tmp_path):
    names = {"shares_its_saved_input": "recipe.forwards=2", "ignores_zero_strides": "recipe.upstream=expanded"}
    records = run(tmp_path, *CHECK, "mode=bwd", impls(*names, "norm")).by_backend
    assert records["norm"]["status"] == "pass", records["norm"]["reason"]
    assert all(word in smallest(records[name]) for name, word in names.items())


def test_a_check_that_runs_out_of_time_is_weak(tmp_path):
    (record,) = run(tmp_path, *CHECK[:-1], "budget=0.001").records
    assert (record["status"], record["flags"]) == ("pass", ["weak"]) and "not reached" in record["notes"][0]
