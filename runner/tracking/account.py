"""Where runs go. The mode, key, host, entity and project are those that wandb's own settings give."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import UsageError
from runner.records.folder import read_manifest

PROJECT = "kernel-runner"


@dataclass(frozen=True)
class Destination:
    mode: str  # online, offline or disabled
    server: str = ""
    entity: str | None = None  # None stands for the account's default
    project: str = PROJECT


def check_settings(settings: Mapping[str, Any], folder: Path | None = None, asker: str = "") -> Destination:
    """Resolve a sweep's `wandb` settings, with no prompt and no network, or raise UsageError.

    What they leave out comes from the sweep in `folder`, and then from wandb. `asker` names a command for an error.
    """
    mode = settings["mode"]
    if mode == "disabled" or (mode == "auto" and os.environ.get("WANDB_MODE") == "disabled"):
        return Destination("disabled")  # without the second that importing wandb takes
    stored = read_manifest(folder).get("wandb", {}) if folder else {}
    names = {key: str(name) for key in ("project", "entity") if (name := settings[key] or stored.get(key))}
    remarks = io.StringIO()
    with contextlib.redirect_stderr(remarks):
        destination = _ask_wandb(mode, names)
    if "ERROR" in remarks.getvalue() or "WARNING" in remarks.getvalue():  # as on a damaged .netrc
        print(remarks.getvalue(), end="", file=sys.stderr)
    if mode == "online" and destination.mode != "online":
        raise UsageError(
            f"{asker or 'wandb.mode=online'} needs a W&B key for {destination.server}; "
            "run `wandb login` or set WANDB_API_KEY"
        )
    return destination


def _ask_wandb(mode: str, names: dict[str, Any]) -> Destination:
    # wandb.setup() would start a service, and wandb.login() would write to the user's settings.
    import wandb
    from wandb.sdk import wandb_setup
    from wandb.sdk.lib.wbauth import authenticate_session

    try:
        own, asked = wandb_setup.singleton().settings, wandb.Settings(**names)
        if mode == "auto":
            mode = "disabled" if own._noop else "offline" if own._offline else "online"
        if mode == "online" and not authenticate_session(
            host=own.base_url, source="", prompt=False, update_session=False
        ):
            mode = "offline"
    except (wandb.Error, ValueError) as error:
        cause = " ".join(str(error).partition(" [type=")[0].split())
        raise UsageError(f"W&B: {cause.rstrip('.')}. Correct it, or add wandb.mode=disabled") from None
    return Destination(mode, own.base_url, asked.entity or own.entity, asked.project or own.project or PROJECT)


def add_project_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--project", help=f"default: the sweep's, else wandb's own setting, else {PROJECT}")
    parser.add_argument("--entity", help="default: the sweep's, else wandb's own setting, else your account's")
    parser.set_defaults(mode="online")
