"""What a failed case left in its folder: the end of its log, and its error map."""

import base64
import json
import os
from pathlib import Path
from typing import Any

from PIL import Image

from runner.present.text import printable
from runner.records.validation import mismatch

LOG_LINES = 30
LOG_BYTES = 16000
LINE_LENGTH = 400  # a crash ends with a list of every extension module


def _within(folder: Path, name: str, suffix: str) -> Path:
    """A record from elsewhere must not pull a file from outside its folder into the report."""
    path = (folder / name).resolve()
    if path.suffix != suffix or not path.is_relative_to(folder.resolve()) or not path.is_file():
        raise FileNotFoundError(name)
    return path


def log_tail(folder: Path, name: str) -> str | None:
    try:
        with _within(folder, name, ".log").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - LOG_BYTES, 0))
            lines = file.read().decode(errors="replace").splitlines()
    except (OSError, ValueError):
        return None
    return printable("\n".join(line[:LINE_LENGTH] + "…" * (len(line) > LINE_LENGTH) for line in lines[-LOG_LINES:]))


def error_map(folder: Path, name: str) -> dict[str, Any] | None:
    """The picture as a URL and, if the file notes them, the output's `shape` and the flat index of the `worst`."""
    try:
        path = _within(folder, name, ".png")
        with Image.open(path) as picture:
            axes = json.loads(picture.info.get("axes", "{}"))
        url = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    except (OSError, ValueError):
        return None
    return ({} if mismatch(axes, {"shape": [int], "worst": int}) else axes) | {"url": url}
