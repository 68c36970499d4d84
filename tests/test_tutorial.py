"""The commands of docs/tutorial.md, in order. Without a GPU they run in Triton's interpreter, on a few rows."""

import re
import shlex
import shutil

import pytest
import torch
from harness import QUICK, ROOT, read, run

pytestmark = pytest.mark.slow
pytest.importorskip("triton")
PAGE = (ROOT / "docs" / "tutorial.md").read_text()


def test_each_command_gives_what_the_page_says(tmp_path):
    shutil.copytree(ROOT / "examples" / "tutorial", tmp_path, dirs_exist_ok=True)
    on_gpu, results = torch.cuda.is_available(), []
    for command in re.findall(r"^python -m runner (.*)$", PAGE, re.MULTILINE):
        words = shlex.split(command if on_gpu else command.replace("480p", "tiny"))
        if not on_gpu and words[0] != "report":
            words += [*QUICK, "shape.batch=1", "shape.tokens=1"]
            words += ["shape.ffn=40", "budget=5"] if words[0] == "check" else ["baseline=eager"]
        results.append(run(tmp_path, *words, TRITON_INTERPRET=str(int(not on_gpu))))
    first, _, edges, *_ = results
    assert [done.code for done in results] == [1, 0, 1, 0, 0, 0]
    assert re.search(r"^elements wrong.*$", PAGE, re.MULTILINE)[0] in first.out
    assert re.search(r"smallest case that fails: .*recipe=(strided|interleaved)", edges.out)
    assert [record["knobs"] for record in read(tmp_path / "blocks")] == [{"block": 32}, {"block": 1024}]
    assert (tmp_path / "blocks" / "report.html").exists()
