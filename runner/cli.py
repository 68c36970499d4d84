"""The command line: a sweep, or one of the commands that read stored records."""

import importlib
import os
import signal
import sys

from runner.errors import RunError, UsageError, unknown
from runner.present.text import printable

# Each module is imported only when asked for, and its function (main, unless named) returns the exit code.
COMMANDS = {
    "check": "sweep:check",
    "tune": "sweep:tune",
    "profile": "sweep:profile",
    "list": "listing",
    "compare": "compare",
    "report": "report",
    "publish": "publish",
    "dashboard": "dashboard",
    "status": "cluster:status",
    "collect": "cluster:collect",
    "cancel": "cluster:cancel",
}


def _dispatch(arguments: list[str]) -> int:
    # A command's name may follow options, as in `--config-dir mine list`.
    words = [(i, word) for i, word in enumerate(arguments) if not word.startswith("-")]
    words = [
        (i, word)
        for i, word in words
        if i == 0 or arguments[i - 1] in ("-m", "--multirun", "--dry-run") or not arguments[i - 1].startswith("-")
    ]
    module = "sweep"
    if words and "=" not in words[0][1] and not words[0][1].startswith("~"):
        place, name = words[0]
        if name not in COMMANDS:
            raise UsageError(f"{unknown('command', name, COMMANDS)} (a sweep starts with kernel=NAME)")
        module, arguments = COMMANDS[name], arguments[:place] + arguments[place + 1 :]
    module, _, function = module.partition(":")
    return getattr(importlib.import_module(f"runner.commands.{module}"), function or "main")(arguments)


def main(arguments: list[str]) -> int:
    # `python -m` puts the working directory first, where a user's files would hide installed packages.
    if sys.path and sys.path[0] == os.getcwd():
        sys.path.append(sys.path.pop(0))
    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    try:
        return _dispatch(arguments)
    except (UsageError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
