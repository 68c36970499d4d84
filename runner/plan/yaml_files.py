"""A Hydra config source for YAML as people save it: any BOM, UTF-16, `.yml`, comments above `# @package`."""

import functools
import json
import re
from pathlib import Path

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from runner.errors import UsageError
from runner.plan.trees import Tree, plain, resolving

SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 10_000, 32
PACKAGE = re.compile(r"^\s*#\s*@package\s+(\S+)", re.MULTILINE)
ODD_SPACE = re.compile("[\u00a0\u2007\u202f]")


def _read(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path}: a config may take at most {MAX_BYTES // 2**20} MiB")
    data = path.read_bytes()
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}:{line}: byte 0x{data[error.start]:02x} is not UTF-8; save the file as UTF-8"
        ) from None


def _refuse_excess(path: Path, text: str) -> None:
    """Count the values that the file would hold with its aliases expanded, without expanding them."""
    sizes: dict[str | None, int | None] = {}  # by anchor; None until that node ends
    enclosing: list[tuple[str | None, int]] = []  # each open node's anchor, and the count where it began
    count = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        where = f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.AliasEvent):
            if (size := sizes.get(event.anchor, 1)) is None:
                raise UsageError(f"{where}: *{event.anchor} is inside the node that it stands for")
            count += size
        elif isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, count))
            sizes[event.anchor], count = None, count + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = enclosing.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor], count = 1, count + 1
        if len(enclosing) > MAX_DEPTH:
            raise UsageError(f"{where}: nested more than {MAX_DEPTH} deep")
        if count > MAX_VALUES:
            raise UsageError(f"{where}: more than {MAX_VALUES:,} keys and values, counting what aliases stand for")


def _refuse_misreadings(path: Path, node: yaml.Node | None) -> None:
    """Refuse valid YAML that does not mean what it looks like."""
    if isinstance(node, yaml.ScalarNode) and not node.style:
        where = f"{path}:{node.start_mark.line + 1}"
        if node.tag.endswith((":int", ":float")) and ":" in node.value:
            raise UsageError(f"{where}: YAML reads {node.value} as a base-60 number; put it in quotes")
        if node.tag.endswith(":int") and re.fullmatch(r"0\d+", node.value):
            raise UsageError(f"{where}: YAML reads {node.value} as octal; remove the leading zero")
        if ODD_SPACE.search(node.value):
            raise UsageError(f"{where}: a non-breaking space in {node.value!r}; use an ordinary one")
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_misreadings(path, item)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.style and ":" in key.value:
                raise UsageError(f"{path}:{key.start_mark.line + 1}: '{key.value}' needs a space after the colon")
            _refuse_misreadings(path, key)
            _refuse_misreadings(path, value)


@functools.lru_cache(1024)  # Hydra loads a file again for each composition
def _parse(path: Path, text: str) -> Tree:
    try:
        _refuse_excess(path, text)
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        if root is None or root.tag.endswith(":null"):
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise UsageError(
                f"{path}:{root.start_mark.line + 1}: expected 'key: value' lines, with a space after the colon"
            )
        _refuse_misreadings(path, root)
        with resolving(f"{path}: "):
            return plain(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = "a tab; indent and separate with spaces" if "'\\t'" in str(error.problem) else error.problem
        for number in (line, line - 1):  # the parser often notices a line late
            if ODD_SPACE.search("".join(text.split("\n")[number - 1 : number]).partition("#")[0]):
                raise UsageError(f"{path}:{number}: a non-breaking space; use an ordinary one") from None
        if error.context_mark and error.context_mark.line + 1 != line and "duplicate" not in str(cause):
            cause = f"{cause} ({error.context} from line {error.context_mark.line + 1})"
        raise UsageError(f"{path}:{line}: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}:{line}: {error.reason}") from None
    except RecursionError:  # aliases can nest what the text does not
        raise UsageError(f"{path}: nested more than {MAX_DEPTH} deep") from None


def read_yaml(path: Path) -> Tree:
    return _parse(path, _read(path))


class SavedYaml(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "yaml"

    def file(self, config_path: str) -> Path | None:
        stem = re.sub(r"\.ya?ml$", "", config_path)
        found = [path for suffix in SUFFIXES if (path := Path(self.path, stem + suffix)).is_file()]
        if others := [path for path in found if not path.samefile(found[0])]:
            raise UsageError(f"{found[0]} and {others[0].name} have one name; remove one of them")
        return found[0] if found else None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file(config_path)
        assert path is not None
        text = _read(path)
        package = PACKAGE.search(text)
        # An experiment outside the global package would change nothing, silently.
        implied = "_global_" if config_path.startswith("experiment/") else None
        header = {"package": package[1] if package else implied}
        config = OmegaConf.create(_parse(path, text))
        return ConfigResult(provider=self.provider, path=self.full_path(), config=config, header=header)

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        entries = [entry for entry in Path(self.path, config_path).iterdir() if entry.name[0] not in "._"]
        groups = {entry.name for entry in entries if entry.is_dir()}
        configs = {entry.stem for entry in entries if entry.suffix in SUFFIXES}
        by_type = {ObjectType.GROUP: groups, ObjectType.CONFIG: configs, None: groups | configs}
        return sorted(by_type[results_filter])
