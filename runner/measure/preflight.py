"""Checks that need the operator's own code, made before any case runs and without allocating its tensors."""

from pathlib import Path

import torch

from runner.errors import UsageError, one_line
from runner.measure import targets
from runner.plan import native
from runner.plan.schema import TARGETS
from runner.plan.trees import Tree


def check_operators(configs: list[Tree], modules: list[str]) -> list[float | None]:
    """Refuse missing functions and sizes that an operator rejects. Gives each config's bytes, where known."""
    targets.extend_path(configs[0]["search_path"])
    sizes = [_check(config) for config in configs]
    for target in modules:
        if not (source := target.rpartition(":")[0]).endswith(native.SUFFIXES):
            _must_exist({"_target_": target}, "impl")
        elif reason := native.missing_compiler(Path(source)):  # loading it would compile it
            raise UsageError(reason)
    return sizes


def _must_exist(node: Tree, where: str) -> None:
    try:
        targets.load(node)
    except targets.MissingTarget as error:
        raise UsageError(f"{where}: {error}") from None
    except SyntaxError as error:
        raise UsageError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from None
    except Exception:  # a fault inside the module belongs to the cases that use it
        pass


def _check(config: Tree) -> float | None:
    kernel = config["kernel"]
    if kernel.get("problem"):  # a file that hangs as it is imported must cost only its own case
        return None
    for key in TARGETS:
        if kernel[key]:
            _must_exist(kernel[key], f"kernel={kernel['name']}: {key}")
    if "capture" in config["shape"]:
        return None
    try:
        if (size := targets.cost_of(config).get("bytes")) is not None:
            return size
        with torch.device("meta"):
            made = targets.operator_of(config, torch.device("meta")).make_inputs()
        made = made.values() if isinstance(made, dict) else made if isinstance(made, tuple | list) else [made]
        return sum(x.nbytes for x in made if isinstance(x, torch.Tensor))
    except ValueError as error:
        reason = one_line(error).removeprefix("ValueError: ")
        raise UsageError(f"kernel={kernel['name']} shape={config['shape']['name']}: {reason}") from None
    except Exception:  # not every input maker can work without real values
        return None
