"""Results that a release stored open, whole, in every later one."""

import shutil

from harness import ROOT, read

from runner.cli import main
from runner.records.folder import read_records
from runner.tracking.runs import case_run


def test_format_1(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format_1", tmp_path / "old")
    stored, opened = read(folder), list(read_records(folder))
    assert [record["status"] for record in opened] == ["pass", "wrong", "unsupported"]
    assert all(old.items() <= new.items() for old, new in zip(stored, opened, strict=True))
    assert main(["report", str(folder)]) == main(["compare", str(folder), str(folder)]) == 0
    assert [case_run(record).failed for record in opened] == [False, True, False]
