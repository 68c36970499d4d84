"""argparse, with errors of one line."""

import argparse
from typing import NoReturn

from runner.errors import UsageError, suggestion


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None, add_help: bool = True) -> None:
        super().__init__(
            f"python -m runner {command}".strip(),
            description=description,
            add_help=add_help,
            allow_abbrev=False,
        )
        self.command = command

    def add_config_dirs(self) -> None:
        self.add_argument("--config-dir", "-cd", action="append", default=[], metavar="DIR", help="your own configs")

    def read(self, arguments: list[str]) -> argparse.Namespace:
        """Options may stand anywhere among the other words."""
        parsed, strays = self.parse_known_intermixed_args(list(map(self._as_option, arguments)))
        if strays:
            raise UsageError(f"unknown argument '{strays[0]}'; {suggestion(strays[0], self._option_string_actions)}")
        return parsed

    def _as_option(self, word: str) -> str:
        """A sweep's spelling works for the other commands too: out=x for --out x, wandb.project=x for --project x."""
        key, equals, value = word.partition("=")
        option = f"--{key.removeprefix('wandb.').replace('_', '-')}"
        action = self._option_string_actions.get(option)
        return f"{option}={value}" if equals and self.command and action and action.nargs != 0 else word

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")
