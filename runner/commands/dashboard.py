"""`dashboard`: a saved W&B workspace."""

import importlib.util
import tempfile
from pathlib import Path

from runner.commands.parser import Parser
from runner.errors import RunError, UsageError
from runner.tracking.account import add_project_options, check_settings
from runner.tracking.client import Client
from runner.tracking.runs import Dashboard, NotSent


def main(arguments: list[str]) -> int:
    parser = Parser("dashboard", "Create a W&B workspace: what is wrong, who wins, how it scales, what to trust.")
    add_project_options(parser)
    parser.add_argument("--name", default="Kernels", help="of the saved view (%(default)s)")
    parser.add_argument("--timeout", type=float, default=30, metavar="SECONDS")
    options = parser.read(arguments)
    if not importlib.util.find_spec("wandb_workspaces"):
        raise UsageError("dashboard needs one more package: pip install wandb-workspaces")
    destination = check_settings(vars(options), asker="dashboard")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        client = Client(Path(scratch), destination, options.timeout)
        try:
            client.send(Dashboard(options.name))
        except NotSent as error:
            raise RunError(f"the workspace was not saved: {error}") from None
        finally:
            client.close()
    print(client.link)
    return 0
