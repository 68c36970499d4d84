"""One kernel's config, and the shapes, dtypes, recipes and backends that apply to it."""

import copy
from functools import cached_property

from runner.config import BackendConfig, DtypeConfig, KernelConfig, RecipeConfig
from runner.errors import UsageError, suggestion
from runner.plan import schema
from runner.plan.catalog import Catalog
from runner.plan.impl import impl_backend
from runner.plan.overrides import spell
from runner.plan.trees import Tree, merge

TABLES = ("shapes", "default_shape", "dtypes", "recipes", "edges", "backends", "baselines", "description")
SCHEMAS = {"backend": BackendConfig, "recipe": RecipeConfig, "dtype": DtypeConfig}


class Kernel:
    def __init__(self, catalog: Catalog, name: str) -> None:
        self.catalog, self.name = catalog, name
        self.where, node = self._read()
        self.config = self.written = schema.complete_kernel(node, self.where)
        self.words = [f"kernel={spell(name)}"]  # the overrides that choose it
        self.variant: Tree = {}  # what sets all of its cases apart
        self.option_defaults: Tree = self.config["options"]
        self._nodes: dict[tuple[str, str], Tree] = {}
        self._shape_files: dict[str, str] = {}

    def _read(self) -> tuple[str, Tree]:
        """Where it is written, and what is written there."""
        return self.catalog.where("kernel", self.name), self.catalog.option("kernel", self.name)

    def edited(self, edits: Tree) -> "Kernel":
        """With the values of overrides such as kernel.causal=true."""
        kernel = copy.copy(self)
        cleared = {key: schema.defaults(KernelConfig).get(key) for key, value in edits.items() if value is None}
        kernel.config = schema.complete_kernel(edits, self.where, self.written | cleared)
        for option, value in kernel.config["options"].items():
            if not schema.same_kind(value, default := self.option_defaults.get(option)):
                raise UsageError(f"kernel.{option} must be {schema.KINDS[type(default)]}, not {value!r}")
        if edits.keys() & TABLES:  # what was worked out from the tables no longer holds
            kernel._nodes = {}
            for name in ("example_dims", "_shape_names"):
                vars(kernel).pop(name, None)
        return kernel

    @property
    def operator(self) -> Tree:
        """What a case's config holds of it."""
        return {"name": self.name} | {key: value for key, value in self.config.items() if key not in TABLES}

    def names(self, group: str) -> list[str]:
        """The options of a group that apply to this kernel."""
        if group == "shape":
            return self._shape_names
        if group == "dtype":
            return self.config["dtypes"]
        if group == "backend":
            return list(self.config["backends"])
        own = self.config["recipes"]
        recipes = dict.fromkeys(["usual", *self.catalog.names("recipe"), *own])
        return [name for name in recipes if own.get(name, {}) is not None]

    def default_names(self, group: str) -> list[str]:
        if group == "shape":
            return [self.config["default_shape"]]
        return self.names(group) if group == "backend" else self.names(group)[:1]

    def own_dtype(self, shape: str) -> str | None:
        """The dtype that a shape has unless the command names one, if it has any."""
        return None

    def impl(self, spec: str) -> Tree:
        """The backend that a value of `impl` stands for."""
        return impl_backend(spec)

    def usual(self, settings: Tree) -> Tree:
        """The defaults of the settings, for its cases."""
        return settings

    def settle(self, config: Tree, changed: Tree) -> tuple[Tree, Tree]:
        """Check and finish a case's config, whose shape has had the `changed` sizes overridden.

        Gives further fields of its record: those that are part of its identity, and those that are not.
        """
        dims = {name: value for name, value in config["shape"].items() if name != "name"}
        schema.check_dims(dims, self.example_dims, "shape" if changed else self.shape_file(config["shape"]["name"]))
        return {}, {"dims": dims}

    @cached_property
    def example_dims(self) -> Tree:
        """The first shape names the kernel's dimensions."""
        return self._sizes(next(iter(self.config["shapes"])))

    @cached_property
    def _shape_names(self) -> list[str]:
        """Those that the kernel lists, and any shape file with exactly its dimensions."""
        listed = list(self.config["shapes"])
        others = (name for name in self.catalog.names("shape") if name not in listed)
        return listed + [name for name in others if self.example_dims and self._fits(name)]

    def _fits(self, shape: str) -> bool:
        try:
            return self._sizes(shape).keys() == self.example_dims.keys()
        except UsageError:  # a broken file matters only to a command that asks for it
            return False

    def _sizes(self, shape: str) -> Tree:
        sizes = merge(self.config["shapes"].get(shape), self.catalog.option("shape", shape))
        return {name: value for name, value in sizes.items() if name != "name"}

    def shape_file(self, shape: str) -> str:
        if shape not in self._shape_files:
            self._shape_files[shape] = self.catalog.where("shape", shape)
        return self._shape_files[shape]

    def misfit(self, shape: str) -> str:
        """Why a shape does not apply."""
        sizes = self._sizes(shape)
        missing = [name for name in self.example_dims if name not in sizes]
        extra = [name for name in sizes if name not in self.example_dims]
        where = self.shape_file(shape)
        if not sizes and shape != "tiny" and shape in self.catalog.names("shape"):
            return f"{where} sets no dimension; {self.name} needs {', '.join(missing)}"
        if len(missing) > len(self.example_dims) / 2:  # another kernel's shape, not a mistyped one
            return f"{self.name} has no shape '{shape}'; {suggestion(shape, self.names('shape'))}"
        if extra:
            hint = suggestion(str(extra[0]), missing or self.example_dims)
            return f"{where}: {self.name} has no dimension '{extra[0]}'; {hint}"
        return f"{where}: {self.name} also needs {', '.join(missing)}"

    def node(self, group: str, name: str) -> Tree:
        """One option of a group, as this kernel uses it."""
        if (group, name) not in self._nodes:
            self._nodes[group, name] = self._node(group, name)
        return self._nodes[group, name]

    def _node(self, group: str, name: str) -> Tree:
        if group == "shape":  # a file that several kernels share may hold more dimensions than this one has
            inline = self.config["shapes"].get(name) or {}
            if any(key not in self.example_dims for key in inline):
                raise UsageError(self.misfit(name))
            return {key: value for key, value in self._sizes(name).items() if key in self.example_dims}
        if group == "dtype" and name not in (known := self.catalog.names("dtype")):
            raise UsageError(f"{self.where}: unknown dtype '{name}'; {suggestion(name, known)}")
        node = schema.complete(SCHEMAS[group], self.catalog.option(group, name), self.catalog.where(group, name))
        if group != "dtype" and (own := self.config[f"{group}s"].get(name)) is not None:
            shared = node if group == "backend" else None  # a kernel's recipe replaces the general one of that name
            node = schema.complete(SCHEMAS[group], own, f"{self.where}: {group}s.{name}", shared)
        if group == "backend" and not isinstance(node["_target_"], str):
            raise UsageError(f"{self.where}: backends.{name} needs a _target_")
        return node
