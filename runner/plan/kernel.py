"""One kernel's config, and the shapes, dtypes, recipes and backends that apply to it."""

from functools import cached_property

from runner.errors import UsageError, suggestion
from runner.plan import schema
from runner.plan.catalog import Catalog
from runner.plan.trees import Tree, merge

TABLES = ("shapes", "default_shape", "dtypes", "recipes", "backends", "baselines", "description")


class Kernel:
    def __init__(self, catalog: Catalog, name: str, edits: Tree | None = None) -> None:
        self.catalog, self.name = catalog, name
        self.where = catalog.where("kernel", name)
        written = schema.complete_kernel(catalog.option("kernel", name), self.where)
        self.config = schema.complete_kernel(merge(written, edits), self.where)
        self.operator = {"name": name} | {key: value for key, value in self.config.items() if key not in TABLES}
        self.option_defaults: Tree = written["options"]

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

    def misfit(self, shape: str) -> str:
        """Why a shape does not apply."""
        sizes = self._sizes(shape)
        missing = [name for name in self.example_dims if name not in sizes]
        extra = [name for name in sizes if name not in self.example_dims]
        where = self.catalog.where("shape", shape)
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
        if group == "shape":  # a file that several kernels share may hold more dimensions than this one has
            inline = self.config["shapes"].get(name) or {}
            if any(key not in self.example_dims for key in inline):
                raise UsageError(self.misfit(name))
            return {key: value for key, value in self._sizes(name).items() if key in self.example_dims}
        written = self.catalog.option(group, name)
        if group == "dtype":
            if name not in self.catalog.names("dtype"):
                raise UsageError(
                    f"{self.where}: unknown dtype '{name}'; {suggestion(name, self.catalog.names('dtype'))}"
                )
            return schema.complete(schema.DTYPE, written, self.catalog.where(group, name))
        defaults = schema.BACKEND if group == "backend" else schema.RECIPE
        shared = schema.complete(defaults, written, self.catalog.where(group, name))
        own = self.config[f"{group}s"].get(name)
        if group == "recipe" and own is not None:
            shared = defaults  # a kernel's recipe replaces the general one of that name
        node = schema.complete(shared, own or {}, f"{self.where}: {group}s.{name}")
        if group == "backend" and not isinstance(node["_target_"], str):
            raise UsageError(f"{self.where}: backends.{name} needs a _target_")
        return node
