"""What a sweep asks of SLURM, from the `hydra.launcher` config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError
from runner.plan.case import Case, in_groups
from runner.plan.catalog import BUILT_IN
from runner.plan.trees import Tree, plain, resolving
from runner.records import provenance

OWN_KEYS = ("gpu_type", "wait", "cases_per_task", "max_tasks")
ONE_PROCESS = ("nodes", "tasks_per_node")
NOT_FOR_SBATCH = ("max_num_timeout", "submitit_folder")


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
        try:
            from hydra_plugins.hydra_submitit_launcher.config import SlurmQueueConf
        except ImportError:
            raise UsageError("SLURM needs its launcher: pip install 'hydra-submitit-launcher<1.3'") from None
        with resolving():
            resolved: Any = OmegaConf.to_container(node, resolve=True)
        given = usual | {"submitit_folder": ""} | {key: value for key, value in resolved.items() if value is not None}
        if several := [key for key in ONE_PROCESS if given.get(key, 1) != 1]:
            raise UsageError(f"hydra/launcher={name}: {several[0]} must be 1, since each task is one process")
        own: dict[str, Any] = {key: given.pop(key) for key in OWN_KEYS}
        try:
            queue = plain(OmegaConf.merge(OmegaConf.structured(SlurmQueueConf), given))
        except OmegaConfBaseException as error:
            raise UsageError(f"hydra.launcher.{error.full_key}: {str(error).splitlines()[0]}") from None
        for key, value in (own | {"timeout_min": queue["timeout_min"]}).items():
            if key != "gpu_type" and (type(value) is not type(usual[key]) or (key != "wait" and value < 1)):
                kind = "true or false" if key == "wait" else "a whole number from 1"
                raise UsageError(f"hydra.launcher.{key} must be {kind}, not {value!r}")
        return cls(**own, queue={key: value for key, value in queue.items() if key not in ("_target_", *ONE_PROCESS)})

    def sbatch_parameters(self) -> Tree:
        """As submitit's SlurmExecutor names them."""
        given = {key: value for key, value in self.queue.items() if value is not None and key not in NOT_FOR_SBATCH}
        count = given.pop("gpus_per_node", 0)
        if count and "gpus_per_task" not in given:
            given.setdefault("gres", ":".join(str(part) for part in ("gpu", self.gpu_type, count) if part))
        if "mem_gb" in given:
            given["mem"] = f"{given.pop('mem_gb')}G"
        if "cpus_per_gpu" in given:
            given.pop("cpus_per_task", None)
        # A cluster may have requeueing off by default, and sbatch wants the number of tasks with --gpus-per-task.
        asked = given.get("additional_parameters", {})
        flags = {"requeue": True} if not asked.keys() & {"no-requeue", "no_requeue"} else {}
        given["additional_parameters"] = flags | ({"ntasks": 1} if "gpus_per_task" in given else {}) | asked
        renamed = {"name": "job_name", "timeout_min": "time"}
        return {renamed.get(key, key): value for key, value in given.items()} | {"stderr_to_stdout": True}

    def environment(self) -> str:
        """The submitter cannot see the nodes, so the hardware asked for stands in for them."""
        asked = self.sbatch_parameters()
        hardware = [asked.get(key) for key in ("partition", "gres", "constraint", "setup")]
        return provenance.digest([provenance.packages(), hardware])

    def pack(self, cases: Sequence[Case], array_limit: int) -> list[list[Case]]:
        """Tasks of whole groups, so that the backends of one shape share a GPU."""
        size = max(self.cases_per_task, math.ceil(len(cases) / min(self.max_tasks, array_limit)))
        tasks: list[list[Case]] = []
        for group in in_groups(cases):
            if not tasks or len(tasks[-1]) >= size:
                tasks.append([])
            tasks[-1] += group
        return tasks
