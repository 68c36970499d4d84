"""Which W&B project is meant and whether there is a key, found without the client and without a prompt."""

import argparse
import netrc
import os
from pathlib import Path
from urllib.parse import urlparse

from runner.errors import UsageError
from runner.records.folder import read_manifest

PROJECT = "kernel-runner"


def server() -> str:
    return os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai"


def has_key() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        hosts = netrc.netrc(os.path.expanduser(os.environ.get("NETRC", "~/.netrc"))).hosts
    except (OSError, netrc.NetrcParseError):
        return False
    return urlparse(server()).netloc in hosts


def require_key(what: str) -> None:
    if not has_key():
        raise UsageError(f"{what} needs a W&B key; run `wandb login` or set WANDB_API_KEY")


def choose_mode(mode: str) -> str:
    if mode == "online":
        require_key("wandb.mode=online")
    if mode != "auto":
        return mode
    if os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return os.environ["WANDB_MODE"]
    return "online" if has_key() else "offline"


def add_project_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--project", help=f"default: the sweep's, else WANDB_PROJECT, else {PROJECT}")
    parser.add_argument("--entity", help="default: the sweep's, else WANDB_ENTITY, else your account's")


def project_of(folder: Path | None, project: str | None, entity: str | None) -> dict[str, str | None]:
    """What is asked for now wins over what the sweep in `folder` asked for, and that over the environment."""
    stored = read_manifest(folder).get("wandb", {}) if folder else {}
    return {
        "project": project or stored.get("project") or os.environ.get("WANDB_PROJECT") or PROJECT,
        "entity": entity or stored.get("entity") or os.environ.get("WANDB_ENTITY"),
    }
