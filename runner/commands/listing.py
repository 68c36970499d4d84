"""`list`: what exists, and what runs on this machine."""

import contextlib
import sys
import textwrap

from runner.commands.parser import Parser
from runner.errors import UsageError, unknown
from runner.execute.device import probe
from runner.execute.isolation import Forked
from runner.execute.support import why_unsupported
from runner.plan.catalog import Catalog
from runner.plan.kernel import Kernel
from runner.plan.trees import Tree
from runner.present.table import WIDTH


def main(arguments: list[str]) -> int:
    parser = Parser("list", "Show the kernels with their shapes, dtypes and backends, and which of those run here.")
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help="only these")
    parser.add_config_dirs()
    options = parser.read(arguments)
    catalog = Catalog(options.config_dir)
    names = [name.removeprefix("kernel=") for name in options.kernels] or catalog.names("kernel")
    for name in names:
        if name not in catalog.names("kernel"):
            raise unknown("kernel", name, catalog.names("kernel"))
    with contextlib.closing(Forked()) as isolation:
        kernels = [Kernel(catalog, name) for name in names]
        try:
            facts = probe(isolation, "auto")
        except UsageError as error:
            print(f"note: {error}", file=sys.stderr)
            facts = probe(isolation, "cpu")
    print(f"This machine: {facts['gpu'] or 'no GPU'}, torch {facts['torch']}")
    for kernel in kernels:
        _print_kernel(kernel, facts)
    print()
    _print_names("experiments", catalog.names("experiment"), "")
    return 0


def _print_names(label: str, names: list[str], indent: str = "  ") -> None:
    if names:
        first = f"{indent}{label:<9} "
        print(textwrap.fill(" ".join(names), WIDTH, initial_indent=first, subsequent_indent=" " * len(first)))


def _print_kernel(kernel: Kernel, facts: Tree) -> None:
    print(f"\n{kernel.name}: {kernel.config['description']}".rstrip(": "))
    for group in ("shape", "dtype", "recipe"):
        default = kernel.default_names(group)
        _print_names(f"{group}s", [f"[{name}]" if name in default else name for name in kernel.names(group)])
    _print_names("dims", [f"shape.{name}" for name in kernel.example_dims])
    _print_names("options", [f"kernel.{name}={str(value).lower()}" for name, value in kernel.option_defaults.items()])
    print("  backends")
    width = max(map(len, kernel.names("backend")), default=0)
    folders = kernel.catalog.code_path
    for name in kernel.names("backend"):
        node = kernel.node("backend", name)
        knobs = f"; knobs: {', '.join(node['knobs'])}" if node["knobs"] else ""
        print(f"    {name:<{width}}  {why_unsupported(node, None, facts, folders) or 'runs here'}{knobs}")
