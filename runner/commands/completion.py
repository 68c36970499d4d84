"""Tab completion. Hydra answers the queries, but its own script does not recognise `python -m`."""

import os
import re

from hydra.core.utils import env_override

from runner import app
from runner.errors import UsageError
from runner.plan.catalog import Catalog

COMMANDS = "python python3 run"  # `run` is scripts/run
INSTALL = rf"""
_kernel_runner() {{
  local line=${{COMP_LINE:0:COMP_POINT}} start='^(.* -m +runner|[^ ]*scripts/run) (.*)$'
  [[ $line =~ $start ]] || return 0
  COMPREPLY=($(COMP_LINE="runner ${{BASH_REMATCH[2]}}" ${{BASH_REMATCH[1]}} -sc query=bash 2> /dev/null))
}}
COMP_WORDBREAKS=${{COMP_WORDBREAKS//=}}
complete -o nospace -o default -F _kernel_runner {COMMANDS}"""
SCRIPTS = {"install": INSTALL.strip(), "uninstall": f"complete -r {COMMANDS}\nunset -f _kernel_runner"}


def main(words: list[str]) -> int:
    action, _, shell = " ".join(words).partition("=")
    if action not in (*SCRIPTS, "query") or shell != "bash":
        raise UsageError('completion is for Bash: eval "$(python -m runner -sc install=bash)"')
    if action in SCRIPTS:
        print(SCRIPTS[action])
        return 0
    line = re.sub(r"^.*? -m +runner\b", "runner", os.environ.get("COMP_LINE", "runner "))
    folders = re.findall(r" (?:--config-dir|-cd)[ =](\S+)", line)
    # Hydra would try to compose the earlier words, and only those that name a config are its to compose.
    catalog, (*earlier, last) = Catalog(folders), line.split(" ")[1:] or [""]
    chosen = [word for word in earlier if word.partition("=")[2] in catalog.names(word.partition("=")[0])]
    with env_override({"COMP_LINE": " ".join(["runner", *chosen, last])}):
        app.call_hydra(catalog, ["-sc", "query=bash"])
    return 0
