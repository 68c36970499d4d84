"""Cases as Hydra jobs. Each has a config, a folder with `.hydra/` in it, callbacks, and the task function."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import run_job, setup_globals
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from runner.config import SWEEP_WIDE
from runner.errors import RunError
from runner.plan.case import Case
from runner.plan.catalog import GROUPS
from runner.plan.trees import Tree, plain, resolving
from runner.records.schema import FINE, Record

# What the task function is to do, where the launcher that calls it is one of ours.
WORK: ContextVar[Callable[[], float] | None] = ContextVar("work", default=None)
_IN_HYDRA = threading.RLock()  # a job's working directory, variables and HydraConfig belong to the whole process


class CaseFailed(Exception):
    """It makes the job's status FAILED. The record has the whole story."""


def latency(record: Record) -> float:
    """What a search minimises: microseconds for a case that passed and was timed, and infinity for any other."""
    return record["latency_us"] or math.inf


def job_result(record: Record) -> float:
    if record["status"] not in FINE:
        raise CaseFailed(f"{record['status']}: {record['reason']}")
    return latency(record)


def with_hydra(tree: Tree, master: DictConfig) -> DictConfig:
    """A config that has a copy of the master's `hydra` node, and the same ${now:…}."""
    config = OmegaConf.create(tree)
    config.hydra = master.hydra
    OmegaConf.copy_cache(master, config)
    return config


@contextlib.contextmanager
def as_hydra_config(config: DictConfig) -> Iterator[None]:
    """Inside, ${hydra:…} resolves, and an interpolation that does not is an error of one line."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        with resolving():
            yield
    finally:
        HydraConfig.instance().cfg = before
        OmegaConf.set_readonly(config.hydra, False)


def override_dirname(overrides: Sequence[str], hydra: DictConfig) -> str:
    rule = hydra.job.config.override_dirname
    kept = sorted(word for word in overrides if word.partition("=")[0].lstrip("+~") not in rule.exclude_keys)
    return rule.item_sep.join(kept).replace("=", rule.kv_sep)


@dataclass
class Jobs:
    master: DictConfig
    callbacks: Any = None  # Hydra's, once it has started
    task_function: TaskFunction | None = None

    def __post_init__(self) -> None:
        self._settings = {key: value for key, value in plain(self.master).items() if key in SWEEP_WIDE}
        self._last: DictConfig | None = None  # a job's config is asked for twice, and takes 50 ms

    @property
    def is_one_job(self) -> bool:
        """Without -m, Hydra runs a single job, and every case belongs to it."""
        return self.master.hydra.mode == RunMode.RUN

    def config(self, case: Case) -> DictConfig:
        """The resolved case, as the job's config. The case's own process enters it too, so its folder is decided."""
        if (last := self._last) is not None and (last.case, last.hydra.job.get("num", 0)) == (case.id, case.number):
            return last
        config = with_hydra(case.config | self._settings | {"case": case.id}, self.master)
        hydra = config.hydra
        if not self.is_one_job:
            hydra.job.num, hydra.job.id = case.number, str(case.number)
            hydra.overrides.task = case.overrides
            hydra.job.override_dirname = override_dirname(case.overrides, hydra)
            with open_dict(hydra.runtime.choices):
                hydra.runtime.choices.update({group: case.head[group] for group in GROUPS})
        with _IN_HYDRA:
            with as_hydra_config(config):
                folder = hydra.run.dir if self.is_one_job else os.path.join(hydra.sweep.dir, str(hydra.sweep.subdir))
            hydra.runtime.output_dir = folder
            with as_hydra_config(config), read_write(hydra):
                OmegaConf.resolve(hydra.job.env_set)
                OmegaConf.resolve(hydra.job_logging)
        self._last = config
        return config

    def run(self, case: Case, work: Callable[[], Record]) -> Record:
        """Hydra's job round `work`, which gives the case's record."""
        if self.is_one_job or self.task_function is None:
            return work()
        results: list[Record | Exception] = []
        config = self.config(case)
        with _IN_HYDRA:
            outside = _State(list(config.hydra.job.env_set))

            def inside() -> float:
                with contextlib.nullcontext() if self._settings["in_process"] else _released(outside):
                    try:
                        results.append(record := work())
                    except Exception as error:  # Hydra would keep it as the job's result, and go on
                        results.append(error)
                        raise
                return job_result(record)

            setup_globals()
            token = WORK.set(inside)
            context = HydraContext(config_loader=None, callbacks=self.callbacks)  # type: ignore[arg-type]
            try:
                with resolving():
                    run_job(self.task_function, config, "hydra.sweep.dir", "hydra.sweep.subdir", context, False)
            except OSError as error:
                raise RunError(f"cannot write {error.filename or config.hydra.sweep.dir}: {error.strerror}") from None
            finally:
                WORK.reset(token)
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]


class _State:
    """What a Hydra job changes in its process."""

    def __init__(self, variables: list[str]) -> None:
        self.folder, self.hydra = os.getcwd(), HydraConfig.instance().cfg
        self.variables = {name: os.environ.get(name) for name in variables}

    def restore(self) -> None:
        os.chdir(self.folder)
        HydraConfig.instance().cfg = self.hydra
        for name, value in self.variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _released(outside: _State) -> Iterator[None]:
    """Step out of the job while its child works, so that another GPU's thread can start one."""
    inside = _State(list(outside.variables))
    outside.restore()
    _IN_HYDRA.release()
    try:
        yield
    finally:
        _IN_HYDRA.acquire()
        inside.restore()
