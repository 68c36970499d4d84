"""Showing what a command would do: --help, --cfg and the dry run."""

from omegaconf import DictConfig, OmegaConf

from runner.errors import UsageError
from runner.plan.catalog import BUILT_IN, GROUPS, Catalog
from runner.plan.expand import Plan
from runner.plan.trees import Tree, has, plain
from runner.plan.tuning import size_of
from runner.present.table import aligned
from runner.records.schema import blank, variant_words

USAGE = """\
Check and time GPU kernels.

  python -m runner kernel=fmha shape=hd128 -m                     every backend of a kernel
  python -m runner kernel=fmha shape=hd64,hd128 dtype=bf16,fp16 -m
  python -m runner kernel=fmha shape.kv_len=1000,4096 -m          a dimension as an axis
  python -m runner kernel=fmha backend.block_n=64,128 -m          a tuning knob as an axis
  python -m runner kernel=fmha kernel.causal=true                 an option of the operator
  python -m runner kernel=fmha impl=mine.py:attention             your own function
  python -m runner check kernel=fmha impl=mine.py:attention       every edge of the operator, untimed
  python -m runner tune kernel=fmha backend=triton out=T          search the knobs; tuned=T applies the winners
  python -m runner profile kernel=fmha backend=cute,cudnn         each launch, and why it takes as long as it does
  python -m runner problem=19_ReLU.py impl=mine.py:ModelNew       a file in KernelBench's format
  python -m runner kernel=fmha inputs=calls -m                    the calls that a model made
  python -m runner experiment=NAME -m                             a sweep declared in YAML
  python -m runner kernel=fmha hydra/launcher=slurm -m            on a cluster

Commands, each with its own --help:
  {commands}

Options:
  -m, --multirun        allow Hydra's sweep syntax: a,b  range(1,9)  'glob(*)'
  --dry-run             list the cases and stop
  --cfg job|hydra|all   print the config and stop; -p KEY prints a part of it
  --info [WHAT]         Hydra's search path, defaults list and plugins
  --config-dir DIR      your own configs, which win over built-in ones
  --config-name NAME    a primary config of your own, in place of config.yaml
  -sc install=bash      print the script for tab completion
  --hydra-help          Hydra's own flags and config groups

Exit code: 0 if every case passed or was unsupported, 1 if any failed or none ran, 2 for a bad command.
"""


def print_help(catalog: Catalog, commands: list[str]) -> None:
    print(USAGE.format(commands="  ".join(commands)))
    print("Config groups:")
    for group in (*GROUPS, "experiment"):
        print(f"  {group}: {', '.join(catalog.names(group))}")
    print("\nSettings:\n")
    print((BUILT_IN / "config.yaml").read_text().split("\n\n", 1)[1], end="")


def print_config(plan: Plan | None, catalog: Catalog, composed: DictConfig, part: str, package: str | None) -> None:
    """One document, or a list under `cases` of what differs between several cases."""
    job = catalog.defaults if plan is None else _factored([case.config | plan.settings for case in plan.cases])
    config = (job if part != "hydra" else {}) | ({"hydra": plain(composed.hydra)} if part != "job" else {})
    if package:
        if not has(config, package):
            raise UsageError(f"the config has no '{package}', or it differs between the cases")
        for key in package.split("."):
            config = config[key]
    print(
        OmegaConf.to_yaml(config) if isinstance(config, dict | list) else config,
        end="" if isinstance(config, dict | list) else "\n",
    )


def _factored(configs: list[Tree]) -> Tree:
    configs = [config | {"baselines": [node["name"] for node in config["baselines"]]} for config in configs]
    shared = {key: value for key, value in configs[0].items() if all(other[key] == value for other in configs)}
    cases = [{key: value for key, value in config.items() if key not in shared} for config in configs]
    return shared | ({"cases": cases} if len(configs) > 1 else {})


def print_cases(plan: Plan) -> None:
    rows = [("kernel", "shape", "dtype", "backend", "")]
    for case in plan.cases:
        head = case.head
        sizes = [size_of(case.config["space"]["knobs"])] if head.get("task") == "tune" else []
        rows.append(
            (
                head["kernel"],
                head["shape"],
                head["dtype"],
                head["backend"],
                " ".join([*variant_words(blank() | head), *(f"({size} configs)" for size in sizes)]),
            )
        )
    print("\n".join(aligned(rows, 5)))
    print(f"{len(plan.cases)} case{'s' * (len(plan.cases) != 1)}")
