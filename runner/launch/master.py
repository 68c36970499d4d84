"""The config of a whole sweep: what its cases share, its settings, and Hydra's node with the folders decided."""

import os
import secrets
from datetime import datetime
from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError
from runner.launch.jobs import as_hydra_config, override_dirname, with_hydra
from runner.plan import schema
from runner.plan.catalog import GROUPS
from runner.plan.expand import Plan
from runner.plan.overrides import Axis
from runner.plan.trees import Tree, leaves, merge, nest, plain

SWEEPER = "hydra_plugins.kernel_runner.sweeper.PlanSweeper"
LOCAL, SLURM, OTHER = (f"hydra_plugins.kernel_runner.launchers.{name}Launcher" for name in ("Local", "Slurm", "Other"))
# Ours stand in for these, and take their keys.
STAND_INS = {
    "BasicSweeper": SWEEPER,
    "BasicLauncher": LOCAL,
    "SlurmLauncher": SLURM,
}
HYDRAS_DIRS = ("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}")


def choose_plugins(hydra: DictConfig) -> None:
    """Put our plugins in place of Hydra's basic ones, and refuse one that is not installed."""
    for key, kind in (("launcher", Launcher), ("sweeper", Sweeper)):
        target = str(OmegaConf.select(hydra, f"{key}._target_"))
        installed = [f"{plugin.__module__}.{plugin.__name__}" for plugin in Plugins.instance().discover(kind)]
        if target not in installed:
            raise UsageError(f"hydra.{key}._target_={target} is not an installed Hydra {key}")
        if target.startswith(("hydra.", "hydra_plugins.hydra_submitit_launcher.")):
            hydra[key]._target_ = STAND_INS.get(target.rpartition(".")[2], target)


def refuse_plugins_without_multirun(hydra: DictConfig) -> None:
    for key, own in (("launcher", LOCAL), ("sweeper", SWEEPER)):
        if hydra.mode == RunMode.RUN and hydra[key]._target_ != own:
            raise UsageError(f"hydra/{key}={hydra.runtime.choices[f'hydra/{key}']} needs -m, or Hydra would ignore it")


def shared(configs: list[Tree]) -> Tree:
    """What all of these hold. Where a node differs, the keys in it that do not."""
    first = configs[0]
    same = {key: value for key, value in first.items() if all(other.get(key, ...) == value for other in configs)}
    nodes = [key for key in first if key not in same and all(isinstance(other.get(key), dict) for other in configs)]
    return same | {key: shared([other[key] for other in configs]) for key in nodes}


def master_config(plan: Plan, composed: DictConfig, axes: dict[str, Axis]) -> DictConfig:
    """Its settings and folders hold no interpolation. `out` is the folder for the records."""
    common = shared([case.config for case in plan.cases])
    master = with_hydra(
        {key: common[key] for key in common if key not in ("baselines", "space")} | plan.settings, composed
    )
    hydra = master.hydra
    hydra.job.chdir = bool(hydra.job.chdir)
    overrides = plain(hydra.overrides)
    hydra.job.override_dirname = override_dirname(overrides["task"], hydra)
    with open_dict(hydra.runtime.choices):
        hydra.runtime.choices.update({group: common[group].get("name") for group in GROUPS})

    typed = {word.partition("=")[0].lstrip("+") for word in overrides["hydra"]}
    own, other = ("run", "sweep") if hydra.mode == RunMode.RUN else ("sweep", "run")
    is_set = plain(hydra[own])["dir"] not in HYDRAS_DIRS
    node = own if is_set else other if f"hydra.{other}.dir" in typed else None
    with as_hydra_config(master):
        settings = [(key, _resolved(master, key)) for key, _ in leaves(plan.settings)]
        folder = node and str(_resolved(master, f"hydra.{node}.dir"))
    settings_tree = merge(*(nest(key, schema.setting(key, value)) for key, value in settings))
    out, is_typed = settings_tree["out"], f"hydra.{node}.dir" in typed
    if folder and (not out or (is_typed and not axes["out"].typed)):
        out = folder
    if settings_tree["resume"] and not out:
        raise UsageError("resume=true needs out=DIR, the folder to go on with")
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(4)}"
    out = os.path.expanduser(out or f"outputs/{stamp}")
    master.merge_with(settings_tree | {"out": os.path.abspath(out) if hydra.job.chdir else out, "stamp": stamp})
    hydra.run.dir = hydra.sweep.dir = os.path.abspath(os.path.expanduser(folder) if folder and is_typed else out)
    return master


def _resolved(master: DictConfig, key: str) -> Any:
    try:
        value = OmegaConf.select(master, key, throw_on_missing=True)
    except OmegaConfBaseException as error:
        advice = "A sweep has one folder; for what differs between its cases, use hydra.sweep.subdir with -m"
        raise UsageError(f"{key}: {str(error).splitlines()[0]}{f'. {advice}' * key.endswith(('dir', 'out'))}") from None
    return plain(value) if OmegaConf.is_config(value) else value


def sweep_environment(master: DictConfig) -> dict[str, str]:
    """Those of `hydra.job.env_set` that are the same for every job. They are set before torch is imported."""
    found: dict[str, str] = {}
    with as_hydra_config(master):
        for name in master.hydra.job.env_set:
            value = OmegaConf.select(master.hydra.job.env_set, name, throw_on_resolution_failure=False)
            found |= {name: value} if value is not None else {}
    return found


def with_our_launcher(master: DictConfig) -> DictConfig:
    """The config for a sweeper, which only ever talks to one of our launchers."""
    config = with_hydra({key: value for key, value in plain(master).items() if key != "hydra"}, master)
    if config.hydra.launcher._target_ not in (LOCAL, SLURM):
        config.hydra.launcher = {"_target_": OTHER}
    return config
