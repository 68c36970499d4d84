"""From a command line to cases, and the errors that stop it first. None of this runs a kernel."""

import codecs
import shlex
import subprocess
import sys

import pytest
import yaml
from harness import FIXTURES, ROOT, environment
from hydra import compose, initialize_config_dir
from hypothesis import given
from hypothesis import strategies as st

from runner.cli import main
from runner.plan.axes import read_axes
from runner.plan.catalog import BUILT_IN, GROUPS, Catalog
from runner.plan.expand import expand
from runner.plan.overrides import spell


def plan(*overrides, folders=(FIXTURES,)):
    catalog = Catalog(folders)
    return expand(catalog, read_axes(catalog, overrides, True)[0]).cases


def column(cases, key):
    return [case.head[key] for case in cases]


@pytest.fixture
def refusal(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def refuse(*arguments):
        assert main(list(map(str, arguments))) == 2
        out, err = capsys.readouterr()
        assert not out and len(err.splitlines()) <= 2 and not (tmp_path / "outputs").exists()
        return err

    return refuse


def test_axes_left_out_take_the_kernels_defaults():
    cases = plan("kernel=fmha")
    assert {(case.head["shape"], case.head["dtype"]) for case in cases} == {("hd128", "bf16")}
    assert column(cases, "backend")[:3] == ["triton", "cute", "eager"] and len(cases) == 9


def test_pairs_that_do_not_apply_are_dropped():
    cases = plan("kernel=fmha,toy", "shape=hd64,wide", "backend=cudnn,add", "dtype=fp16,fp32")
    found = [[case.head[key] for key in GROUPS[:4]] for case in cases]
    assert found == [
        ["fmha", "hd64", "fp16", "cudnn"],
        ["fmha", "hd64", "fp32", "cudnn"],
        ["toy", "wide", "fp32", "add"],
    ]
    assert column(plan("kernel=fmha", "shape=glob(*_4k,exclude=hd5*)", "backend=eager"), "shape") == [
        "hd64_4k",
        "hd128_4k",
        "hd256_4k",
        "gemma_4k",
    ]


def test_dimensions_knobs_and_options_are_axes():
    cases = plan(
        "kernel=fmha",
        "shape.kv_len=1000,4096",
        "backend=triton,eager",
        "backend.block_n=32,64",
        "kernel.causal=false,true",
    )
    assert len(cases) == len({case.id for case in cases}) == 2 * 3 * 2
    assert column(cases[:3], "knobs") == [{"block_n": 32}, {"block_n": 64}, {}]
    assert (cases[0].head["options"], cases[-1].head["options"]) == ({}, {"causal": True})
    assert cases[-1].head["dims"]["kv_len"] == 4096


def test_impl_alone_or_beside_backends():
    assert column(plan("kernel=toy", "impl=toy:add"), "backend") == ["toy:add"]
    assert column(plan("kernel=toy", "impl=toy:add", "backend=eager"), "backend") == ["eager", "toy:add"]


def test_an_experiment_and_what_overrides_it():
    cases = plan("experiment=toy_sizes")
    assert len(cases) == 6 and {case.head["dtype"] for case in cases} == {"bf16"}
    assert cases[0].head["dims"] == {"rows": 4, "columns": 12} and cases[0].config["seed"] == 7
    (case,) = plan("experiment=toy_sizes", "shape.rows=5", "backend=add", "backend.repeats=3", "dtype=fp32", "seed=1")
    assert (case.head["dims"]["rows"], case.head["dtype"], case.head["seed"]) == (5, "fp32", 1)


def test_a_cases_command_gives_that_case_again():
    for case in plan("experiment=toy_sizes", "recipe=large", "impl=toy:add", "backend=eager,add"):
        *overrides, flag, folder = shlex.split(case.head["command"])[3:]
        (again,) = plan(*overrides, folders=[folder])
        assert (flag, again.id, again.config) == ("--config-dir", case.id, case.config)


VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("ab1.e-_ ,'\"\\=/:é")


@given(VALUES | st.lists(VALUES, max_size=3))
def test_any_value_can_be_spelled_as_an_override(value):
    from runner.plan.overrides import as_axis as _axis
    from runner.plan.overrides import parse as _parse

    assert _axis(_parse(f"key={spell(value)}")).values == [value]


@pytest.mark.slow
def test_every_built_in_config_is_used_and_composes_in_plain_hydra():
    catalog = Catalog()
    cases = plan(*(f"{group}=glob(*)" for group in GROUPS), folders=())
    with initialize_config_dir(str(BUILT_IN.resolve()), version_base="1.3"):
        for group in GROUPS:
            assert set(catalog.names(group)) <= set(column(cases, group))
            assert compose("config", [f"{group}={catalog.names(group)[0]}"])[group] is not None
    for name in catalog.names("experiment"):
        assert plan(f"experiment={name}", folders=())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("kernel=fmah", "did you mean fmha?"),
        ("kernal=fmha", "did you mean kernel?"),
        ("kernel=fmha shape=hd182", "did you mean hd128?"),
        ("kernel=fmha backend=tritn", "did you mean triton?"),
        ("kernel=fmha baseline=cudn", "did you mean cudnn?"),
        ("kernel=fmha dtype=bfloat16", "bf16"),
        ("kernel=fmha recipe=larg", "did you mean large?"),
        ("kernel=fmha shape.kvlen=3", "did you mean shape.kv_len?"),
        ("kernel=fmha kv_len=3", "did you mean shape.kv_len?"),
        ("kernel=fmha shape.causal=true", "did you mean kernel.causal?"),
        ("kernel=fmha kernel.causal=maybe", "true or false"),
        ("kernel=fmha backend.blok_m=64", "did you mean backend.block_m?"),
        ("kernel=fmha timout=3", "did you mean timeout?"),
        ("kernel=fmha timeout=0", "above 0"),
        ("kernel=fmha mode=backward", "bwd"),
        ("kernel=fmha shape.kv_len=4k", "kv_len must be a whole number"),
        ("kernel=fmha shape.kv_len=-1", "kv_len must be a whole number"),
        ("kernel=fmha shape.kv_len=2**10", "kv_len must be a whole number"),
        ("kernel=fmha shape=hd64,hd128", "add -m"),
        ("kernel=fmha shape=glob(zz*) -m", "matches nothing"),
        ("kernel=glob(zz*) -m", "matches nothing"),
        ("kernel=fmha shape=[", "cannot read"),
        ("kernel=fmha kernel=fmha", "twice"),
        ("kernel=fmha impl=absent.py:f", "no Python file"),
        ("kernel=fmha impl=absent", "FILE.py:FUNCTION"),
        (f"kernel=fmha impl={FIXTURES}/toy.py:dubble", "did you mean double?"),
        ("kernel=fmha resume=true", "needs out="),
        ("kernel=fmha in_process=true", "one case"),
        ("kernel=fmha wandb.mode=online", "wandb login"),
        ("kernel=fmha hydra/launcher=slurm", "needs -m"),
        ("kernel=fmha hydra/launcher=slrum -m", "did you mean slurm?"),
        ("kernel=fmha hydra/launcher=slurm hydra.launcher.partiton=a -m", "did you mean hydra.launcher.partition?"),
        ("kernel=fmha hydra.launcher.partition=a -m", "needs hydra/launcher=slurm"),
        ("kernel=fmha --config-dir nowhere", "not a folder"),
        ("kernel=fmha --dryrun", "did you mean --dry-run?"),
        ("experiment=nothing", "unknown experiment"),
        ("reprot x", "did you mean report?"),
        ("report nowhere", "no results"),
        ("", "name a kernel"),
    ],
)
def test_a_bad_command(refusal, arguments, words):
    assert words in refusal(*arguments.split())


SHAPE = "# Größe\n# @package shape\nrows: 5\ncolumns: ${shape.rows}\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("mine.yml", SHAPE.encode()),
        ("mine.YAML", SHAPE.encode()),
        ("mine.yaml", codecs.BOM_UTF8 + SHAPE.encode()),
        ("mine.yaml", SHAPE.replace("\n", "\r\n").encode()),
        ("mine.yaml", SHAPE.encode("utf-16")),
        ("mine.yaml", SHAPE.encode("utf-16-le")),
        ("mine.yaml", b"---\n# note\n# @package _global_\nshape: {rows: 5, columns: 5}\n"),
        ("mine.yaml", b"defaults: [tiny]\nrows: 5\ncolumns: 5\n"),
    ],
)
def test_yaml_as_people_save_it(tmp_path, name, data):
    (tmp_path / "shape").mkdir()
    (tmp_path / "shape" / name).write_bytes(data)
    cases = plan("kernel=toy", "shape=mine", folders=[FIXTURES, tmp_path])
    assert cases[0].head["dims"] == {"rows": 5, "columns": 5}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"rows: 5\n\tcolumns: 6\n", "mine.yaml:2: a tab"),
        (b"rows: 5\nrows: 6\n", "mine.yaml:2: found duplicate key rows"),
        (b"rows: 5\n# Gr\xf6\xdfe\n", "mine.yaml:2: byte 0xf6 is not UTF-8"),
        (b"{rows:5, columns: 6}\n", "mine.yaml:1: 'rows:5' needs a space"),
        (b"rows: 5\ncolumns: 2:4\n", "mine.yaml:2: YAML reads 2:4 as a base-60"),
        (b"rows: 5\ncolumns: 064\n", "mine.yaml:2: YAML reads 064 as octal"),
        (b"rows: [5\ncolumns: 6\n", "mine.yaml:2: "),
        ("rows:\u00a05\ncolumns: 6\n".encode(), "mine.yaml:1: a non-breaking space"),
        (b"", "mine.yaml sets no dimension"),
        (b"- 5\n", "mine.yaml:1: expected 'key: value'"),
        (b"rows: 4k\ncolumns: 6\n", "mine.yaml: rows must be a whole number"),
        (b"rows: 4\ncolums: 6\n", "did you mean columns?"),
        (b"rows: 4\n", "also needs columns"),
        (b"rows: 4\ncolumns: ${nothing}\n", "nothing"),
    ],
)
def test_broken_yaml(refusal, tmp_path, data, words):
    (tmp_path / "shape").mkdir()
    (tmp_path / "shape" / "mine.yaml").write_bytes(data)
    assert words in refusal("-cd", FIXTURES, "-cd", tmp_path, "kernel=toy", "shape=mine")
    assert plan("kernel=toy", "shape=wide", folders=[FIXTURES, tmp_path])


def test_a_mistyped_key_in_a_kernel(refusal, tmp_path):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel" / "mine.yaml").write_text(
        (FIXTURES / "kernel/toy.yaml").read_text().replace("reference:", "refrence:")
    )
    assert "mine.yaml: unknown key 'refrence'; did you mean reference?" in refusal("-cd", tmp_path, "kernel=mine")


def test_a_users_file_wins_over_a_built_in_and_says_so(tmp_path, capsys):
    (tmp_path / "shape").mkdir()
    (tmp_path / "shape" / "hd64.yaml").write_text("defaults: [hd128]\nbatch: 9\n")
    assert main(["kernel=fmha", "shape=hd64", "--config-dir", str(tmp_path), "--cfg", "job"]) == 0
    out, err = capsys.readouterr()
    assert yaml.safe_load(out)["shape"]["batch"] == 9 and "replaces the built-in" in err


def test_help_cfg_and_info(capsys):
    assert main(["--help"]) == 0 and "hd128_4k" in capsys.readouterr().out
    assert main(["kernel=fmha", "backend=triton", "shape.kv_len=7", "--cfg", "job"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert config["shape"]["kv_len"] == 7 and config["backend"]["_target_"].endswith("triton_forward.attention")
    assert main(["hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["gpus_per_node"] == 1


def test_a_dry_run_of_1000_cases_needs_no_torch_and_writes_nothing(tmp_path):
    arguments = ["kernel=fmha", "-m", "shape.kv_len=range(1,126)", "backend=glob(*,exclude=cute)", "--dry-run"]
    script = f"import sys, runner.cli; assert runner.cli.main({arguments}) == 0; assert 'torch' not in sys.modules"
    out = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment(), text=True)
    assert out.splitlines()[-1] == "1000 cases" and not list(tmp_path.iterdir())


def test_the_runner_names_no_operator():
    folders = ("plan", "launch", "cluster", "execute", "measure", "checking", "edges", "timing", "records", "tracking")
    sources = [path for path in (ROOT / "runner").glob("*/*.py") if path.parent.name in folders]
    assert sources and not [path for path in sources for name in Catalog().names("kernel") if name in path.read_text()]
