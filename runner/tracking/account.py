"""Whether there is a W&B key, found without importing the client and without a prompt."""

import netrc
import os
from urllib.parse import urlparse

from runner.errors import UsageError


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
