"""The configs that exist, found and composed by Hydra."""

import contextlib
import importlib.resources
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from hydra import initialize_config_dir
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError, unknown
from runner.plan.trees import Tree, plain, resolving
from runner.plan.yaml_files import SavedYaml

BUILT_IN = Path(__file__).parents[1] / "conf"
GROUPS = ("kernel", "shape", "dtype", "backend", "recipe")
NOTHING = "_nothing_"  # an empty option of every group


class _Folders(SearchPathPlugin):
    """Puts a catalog's folders ahead of the application's own. Other Hydra applications find it empty."""

    current: Sequence[Path] = ()

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in self.current:
            search_path.prepend("runner", f"yaml://{folder}", SearchPathQuery(provider="main"))


class Catalog:
    """The built-in configs, under those of the user's folders. Each option is composed once."""

    def __init__(self, config_dirs: Sequence[str | Path] = (), config_name: str = "config") -> None:
        self.config_dirs = [Path(folder).expanduser().resolve() for folder in config_dirs]
        for folder in self.config_dirs:
            if not folder.is_dir():
                raise UsageError(f"--config-dir {folder} is not a folder")
        self.config_name = config_name
        self.notices: list[str] = []
        self.defaults = plain(SavedYaml("main", f"yaml://{BUILT_IN}").load_config("config").config)
        del self.defaults["defaults"]
        for group in GROUPS:
            ConfigStore.instance().store(group=group, name=NOTHING, node={})
        self.search([])
        if not (source := next((s for s in self.loader.get_sources() if s.is_config(config_name)), None)):
            raise unknown("config", config_name, self.names(""))
        with resolving(f"{config_name}: "):
            if paths := list(OmegaConf.select(source.load_config(config_name).config, "hydra.searchpath") or ()):
                self.search(paths)

    def search(self, paths: Sequence[str]) -> None:
        """Look in these entries of `hydra.searchpath` too. As in Hydra, they come after the built-in configs."""
        self.searchpath = [_folder_of(path) for path in paths]
        self._options: dict[tuple[str, str], Tree] = {}
        self._names: dict[str, list[str]] = {}
        with self.in_hydra(), initialize_config_dir(str(BUILT_IN), job_name="runner", version_base="1.3"):
            self.loader = GlobalHydra.instance().config_loader()

    @contextlib.contextmanager
    def in_hydra(self) -> Iterator[None]:
        """A Hydra that starts inside has this catalog's search path."""
        for plugin in (SavedYaml, _Folders):
            Plugins.instance().register(plugin)
        _Folders.current = [*self.config_dirs, BUILT_IN, *self.searchpath]
        try:
            yield
        finally:
            _Folders.current = ()

    @property
    def code_path(self) -> list[str]:
        """Where a user's modules are looked for, after the installed packages."""
        return [str(folder) for folder in (*self.config_dirs, *self.searchpath, Path.cwd())]

    def is_other_group(self, override: str) -> bool:
        """Whether it chooses from a group that Hydra composes and the planner does not, such as `experiment`."""
        key = re.split("[=@]", override)[0].lstrip("+~")
        return key not in GROUPS and any(source.is_group(key) for source in self.loader.get_sources())

    def names(self, group: str) -> list[str]:
        if group not in self._names:
            self._names[group] = [name for name in self.loader.get_group_options(group) if name != NOTHING]
        return self._names[group]

    def compose(self, overrides: list[str], primary: bool = True) -> DictConfig:
        name = self.config_name if primary else None
        try:
            return self.loader.load_configuration(name, overrides, RunMode.RUN, from_shell=False)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            cause = str(error.__cause__ or "").partition("\n")[0]
            raise UsageError(" ".join([*str(error).split("\n\n")[0].split(), *cause.split()])) from None
        except KeyError as error:
            raise UsageError(f"hydra.job.env_copy names {error}, which is not set") from None
        except RecursionError:
            raise UsageError(f"a defaults list includes itself, in {' '.join(overrides) or name}") from None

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
        path = f"{group}/{name}"
        if len(files := self.files(path)) > 1:
            is_built_in = files[0].is_relative_to(BUILT_IN)
            self.notices.append(
                f"the built-in {group} '{name}' hides {files[1]}; use --config-dir to replace it"
                if is_built_in
                else f"{files[0]} replaces the built-in {group} '{name}'"
            )
        loaded = next(source for source in self.loader.get_sources() if source.is_config(path)).load_config(path)
        if "defaults" not in loaded.config and loaded.header["package"] in (None, group, "_group_"):
            return plain(loaded.config)  # nothing to compose, which saves 50 ms
        composed = plain(self.compose([f"+{group}={name}"], primary=False))
        if strays := [key for key in composed if key not in (group, "hydra")]:
            raise UsageError(
                f"{self.where(group, name)}: '{strays[0]}' is outside '{group}'; remove the '# @package' line, "
                "or set it in an experiment"
            )
        return composed.get(group, {})


def _folder_of(entry: str) -> Path:
    scheme, _, name = str(entry).rpartition("://")
    folder = Path(name).expanduser().resolve()
    if scheme == "pkg":
        with contextlib.suppress(ImportError, TypeError, ValueError):
            folder = Path(str(importlib.resources.files(name.replace("/", ".")))).resolve()
    if scheme not in ("", "file", "pkg") or not folder.is_dir():
        raise UsageError(f"hydra.searchpath: {entry} is not a folder or a package")
    return folder
