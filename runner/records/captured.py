"""A capture's folder: `calls.json`, which describes the calls, and a safetensors file for each call's values.

Nothing in it is code, and reading it needs no torch. docs/replay.md describes the format.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import UsageError

FORMAT = 1
MANIFEST = "calls.json"
CONTAINERS = {"tuple": tuple, "list": list}
STATISTICS = ("mean", "std", "min", "max")


@dataclass(frozen=True)
class Capture:
    folder: Path
    function: str  # its dotted name
    calls: list[dict[str, Any]]

    def values_file(self, index: int) -> Path:
        return values_file(self.folder, index)


def values_file(folder: Path, index: int) -> Path:
    return folder / f"call{index + 1}.safetensors"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def main_dtype(call: dict[str, Any]) -> str:
    """torch's name for the dtype of the call's first floating-point tensor."""
    return next((form["dtype"] for form in call["tensors"] if "float" in form["dtype"]), "float32")


def read_capture(folder: str | Path) -> Capture:
    """Raises UsageError, naming the file, unless the manifest is whole."""
    path = Path(folder).expanduser().resolve()
    path = path if path.name == MANIFEST else path / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            raise UsageError(f"{path}: format {manifest['format']} is newer than this runner reads; upgrade it")
        _expect(isinstance(manifest["function"], str) and isinstance(manifest["calls"], list), "its function or calls")
        for number, call in enumerate(manifest["calls"], 1):
            _check_call(call, f"call {number}")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; inputs= takes a folder that runner.capture wrote") from None
    except KeyError as error:
        raise UsageError(f"{path} is damaged: {error} is missing") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    if not manifest["calls"]:
        raise UsageError(f"{path} holds no call")
    return Capture(path.parent, manifest["function"], manifest["calls"])


def check_values(capture: Capture, index: int) -> None:
    """Raises UsageError unless that call's values are as they were saved."""
    path, expected = capture.values_file(index), capture.calls[index]["sha256"]
    try:
        if expected and checksum(path) != expected:
            raise UsageError(f"{path} is damaged: its checksum is not the one in {MANIFEST}")
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} cannot be right")


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def _check_call(call: Any, where: str) -> None:
    _expect(_is_size(call["count"]) and call["count"] > 0, f"the count of {where}")
    _expect(isinstance(call["sha256"], str | None), f"the checksum of {where}")
    for tensor in call["tensors"]:
        sizes = [*tensor["shape"], *tensor["strides"], tensor["offset"]]
        _expect(all(map(_is_size, sizes)) and len(tensor["shape"]) == len(tensor["strides"]), f"a shape in {where}")
        _expect(isinstance(tensor["dtype"], str) and type(tensor["stored"]) is bool, f"a dtype in {where}")
        _expect(all(type(tensor[key]) in (int, float) for key in STATISTICS), f"a statistic in {where}")
    for node in [*call["args"], *call["kwargs"].values()]:
        _check_argument(node, len(call["tensors"]), f"an argument of {where}")


def _check_argument(node: Any, tensors: int, what: str) -> None:
    if not isinstance(node, dict):
        return
    _expect(len(node) == 1, what)
    ((kind, content),) = node.items()
    if kind in (*CONTAINERS, "dict"):
        for inner in content.values() if kind == "dict" else content:
            _check_argument(inner, tensors, what)
    elif kind == "tensor":
        _expect(_is_size(content) and content < tensors, what)
    else:
        _expect(kind in ("dtype", "device", "float", "object") and isinstance(content, str), what)
