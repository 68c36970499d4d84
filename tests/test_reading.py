"""Results files as they come back from editors and other tools."""

import json

import pytest
from made_up import ENV, record, store

from runner.cli import main
from runner.records.folder import Folder, read_records


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"env": None}, "env must be an object, not null"),
        ({"latency_us": "fast"}, 'latency_us must be a number of 0 or more, not "fast"'),
        ({"latency_low": -1}, "latency_low must be a number of 0 or more"),
        ({"speedup": True}, "speedup must be a number"),
        ({"tflops": 10**400}, "tflops must be a number"),
        ({"flags": "disturbed"}, "flags must be a list"),
        ({"notes": [3]}, "notes[0] must be text"),
        ({"flags": [None]}, "flags must not hold null"),
        ({"env": ENV | {"matmul_tflops": {"bfloat16": "700"}}}, "env.matmul_tflops.bfloat16 must be a number"),
        ({"outputs": {"out": 1}}, "outputs.out must be an object"),
        ({"backend": ["a"]}, "backend must be text"),
        ({"status": None}, "it has no status"),
    ],
)
def test_a_field_of_the_wrong_type_is_named(tmp_path, capsys, fields, words):
    good, bad = store(tmp_path / "good", record()), store(tmp_path / "bad", record(), record(size=1) | fields)
    for command in (["report", bad], ["compare", good, bad], ["compare", bad, good]):
        assert main(command) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert f"results.jsonl:2: {words}" in line


def test_a_record_needs_only_a_schema_and_a_status(tmp_path):
    folder = store(
        tmp_path, {"schema": 1, "status": "pass", "latency_us": 5, "speedup": 2}, {"schema": 1, "status": "x"}
    )
    assert main(["report", folder]) == main(["compare", folder, folder]) == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_other_unicode_encodings_read_alike_and_can_be_added_to(tmp_path, encoding):
    records = [record(backend="größe"), record(size=1)]
    text = "".join(json.dumps(item, ensure_ascii=False) + "\r\n" for item in records)
    (tmp_path / "results.jsonl").write_bytes(text.encode(encoding))
    assert list(read_records(tmp_path)) == records
    folder = Folder(tmp_path)
    folder.mend()
    folder.append(records[0])
    assert list(read_records(tmp_path)) == [*records, records[0]]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("results.jsonl", json.dumps(record(backend="größe"), ensure_ascii=False).encode("cp1252"), "save it as UTF-8"),
        ("results.jsonl", json.dumps(record(), indent=2).encode(), "each line must be one JSON object"),
        ("results.jsonl", b"[" * 100_000, "not a record"),
        ("sweep.json", b'{"breakdown": {"parts": 3}}', "sweep.json: breakdown.parts must be a list"),
    ],
    ids=["cp1252", "indented", "deep", "manifest"],
)
def test_other_damage_names_its_cause(tmp_path, capsys, name, data, words):
    store(tmp_path, record())
    (tmp_path / name).write_bytes(data)
    assert main(["report", str(tmp_path)]) == 2 and words in capsys.readouterr().err


def test_nan_is_an_unknown_number(tmp_path):
    (tmp_path / "results.jsonl").write_text(json.dumps(record() | {"rel_l2": float("nan")}) + "\n")
    assert next(read_records(tmp_path))["rel_l2"] is None
