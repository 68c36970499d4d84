"""What a sweep asks of SLURM, from the `hydra.launcher` config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError
from runner.execute.local import in_groups
from runner.plan.case import Case, digest
from runner.plan.catalog import BUILT_IN, plain
from runner.plan.trees import Tree
from runner.records import provenance

OWN_KEYS = ("gpu_type", "wait", "cases_per_task", "max_tasks")
FIXED = ("_target_", "submitit_folder", "nodes", "tasks_per_node")  # a task is one process in the sweep's folder


@dataclass(frozen=True)
class Request:
    gpu_type: str | None
    wait: bool
    cases_per_task: int
    max_tasks: int
    queue: Tree  # hydra-submitit-launcher's keys

    @classmethod
    def of(cls, name: str, node: DictConfig) -> "Request":
        usual = plain(OmegaConf.load(BUILT_IN / "hydra/launcher/slurm.yaml"))
        if node._target_ != usual["_target_"]:
            raise UsageError(f"hydra/launcher={name} is not supported; use slurm, or gpus=all on one machine")
        try:
            from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
        except ImportError:
            raise UsageError("SLURM needs its launcher: pip install 'hydra-submitit-launcher<1.3'") from None
        given = {key: value for key, value in plain(node).items() if value is not None and key not in FIXED}
        given = usual | {key: value for key, value in given.items() if value != "${hydra.job.name}"}
        own: dict[str, Any] = {key: given.pop(key) for key in OWN_KEYS}
        try:
            queue = plain(OmegaConf.merge(OmegaConf.structured(SlurmQueueConf), given))
        except OmegaConfBaseException as error:
            raise UsageError(f"hydra.launcher.{error.full_key}: {str(error).splitlines()[0]}") from None
        for key, value in (own | {"timeout_min": queue["timeout_min"]}).items():
            if key != "gpu_type" and (type(value) is not type(usual[key]) or (key != "wait" and value < 1)):
                kind = "true or false" if key == "wait" else "a whole number from 1"
                raise UsageError(f"hydra.launcher.{key} must be {kind}, not {value!r}")
        return cls(**own, queue={key: value for key, value in queue.items() if key not in FIXED})

    def sbatch_parameters(self) -> Tree:
        """As submitit's SlurmExecutor names them."""
        given = {key: value for key, value in self.queue.items() if value is not None and key != "max_num_timeout"}
        count = given.pop("gpus_per_node", 0)
        if count and "gpus_per_task" not in given:
            given.setdefault("gres", ":".join(str(part) for part in ("gpu", self.gpu_type, count) if part))
        if "mem_gb" in given:
            given["mem"] = f"{given.pop('mem_gb')}G"
        if "cpus_per_gpu" in given:
            given.pop("cpus_per_task", None)
        renamed = {"name": "job_name", "timeout_min": "time"}
        return {renamed.get(key, key): value for key, value in given.items()} | {"stderr_to_stdout": True}

    def environment(self) -> str:
        """The submitter cannot see the nodes, so the hardware asked for stands in for them."""
        asked = self.sbatch_parameters()
        return digest([provenance.packages(), [asked.get(key) for key in ("partition", "gres", "constraint", "setup")]])

    def pack(self, cases: Sequence[Case], array_limit: int) -> list[list[Case]]:
        """Tasks of whole groups, so that the backends of one shape share a GPU."""
        size = max(self.cases_per_task, math.ceil(len(cases) / min(self.max_tasks, array_limit)))
        tasks: list[list[Case]] = []
        for group in in_groups(cases):
            if not tasks or len(tasks[-1]) >= size:
                tasks.append([])
            tasks[-1] += group
        return tasks
