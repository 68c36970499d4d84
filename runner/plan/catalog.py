"""The configs that exist, found and composed by Hydra."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError
from runner.plan.trees import Tree
from runner.plan.yaml_files import SavedYaml

BUILT_IN = Path(__file__).parents[1] / "conf"
GROUPS = ("kernel", "shape", "dtype", "backend", "recipe")
NOTHING = "_nothing_"  # an empty option of every group


def plain(node: Any) -> Tree:
    tree: Any = OmegaConf.to_container(node)
    return tree


class Catalog:
    """The built-in configs, under those of the user's folders. Each option is composed once."""

    def __init__(self, config_dirs: Sequence[str | Path] = ()) -> None:
        self.config_dirs = [Path(folder).expanduser().resolve() for folder in config_dirs]
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "runner")
        SourcesRegistry.instance().register(SavedYaml)
        for group in GROUPS:
            ConfigStore.instance().store(group=group, name=NOTHING, node={})
        search_path = create_config_search_path(f"yaml://{BUILT_IN}")
        for folder in self.config_dirs:
            if not folder.is_dir():
                raise UsageError(f"--config-dir {folder} is not a folder")
            search_path.prepend("command-line", f"yaml://{folder}", SearchPathQuery(provider="main"))
        self.loader = ConfigLoaderImpl(search_path)
        self.defaults = plain(SavedYaml("main", f"yaml://{BUILT_IN}").load_config("config").config)
        del self.defaults["defaults"]
        self.notices: list[str] = []
        self._options: dict[tuple[str, str], Tree] = {}
        self._names: dict[str, list[str]] = {}

    def names(self, group: str) -> list[str]:
        if group not in self._names:
            self._names[group] = [name for name in self.loader.get_group_options(group) if name != NOTHING]
        return self._names[group]

    def compose(self, overrides: list[str], config_name: str | None = "config") -> DictConfig:
        try:
            return self.loader.load_configuration(config_name, overrides, RunMode.RUN, from_shell=False)
        except (HydraException, OmegaConfBaseException) as error:
            raise UsageError(" ".join(str(error).split("\n\n")[0].split())) from None

    def files(self, config_path: str) -> list[Path]:
        """The files of that name, the one in force first."""
        sources = (source for source in self.loader.get_sources() if isinstance(source, SavedYaml))
        return [path for source in sources if (path := source.file(config_path))]

    def where(self, group: str, name: str) -> str:
        return str(next(iter(self.files(f"{group}/{name}")), f"{group}={name}"))

    def option(self, group: str, name: str) -> Tree:
        """The contents of GROUP/NAME.yaml; empty where there is no such file."""
        if (group, name) not in self._options:
            self._options[group, name] = self._load(group, name) if name in self.names(group) else {}
        return self._options[group, name]

    def _load(self, group: str, name: str) -> Tree:
        files = self.files(f"{group}/{name}")
        if len(files) > 1:
            self.notices.append(f"{files[0]} replaces the built-in {group} '{name}'")
        loaded = self.loader.repository.load_config(f"{group}/{name}")
        assert loaded is not None
        if not loaded.defaults_list and loaded.header["package"] in (None, group, "_group_"):
            return plain(loaded.config)  # nothing to compose, which saves 50 ms
        composed = plain(self.compose([f"+{group}={name}"], config_name=None))
        if strays := [key for key in composed if key not in (group, "hydra")]:
            raise UsageError(
                f"{self.where(group, name)}: '{strays[0]}' is outside '{group}'; remove the '# @package' line, "
                "or set it in an experiment"
            )
        return composed.get(group, {})
