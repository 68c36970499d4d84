"""The keys that a config may have, as structured configs. conf/config.yaml gives the settings their values."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore

CHOICES = {
    "device": ("auto", "cuda", "cpu"),
    "mode": ("fwd", "bwd", "fwdbwd"),
    "timer": ("auto", "cupti", "events", "graph", "sustained", "wall", "none"),
    "wandb.mode": ("auto", "online", "offline", "disabled"),
}
ABOVE_ZERO = ("timeout", "budget", "sampling.max_samples")  # other numbers may be zero
SWEEP_WIDE = ("out", "resume", "dry_run", "show", "in_process", "gpus", "compile_workers", "wandb")


@dataclass
class KernelConfig:
    """kernel/NAME.yaml. A function is a path, or a node with a `_target_`."""

    description: str = ""
    inputs: Any = None
    reference: Any = None
    oracle: Any = None
    cost: Any = None
    metrics: Any = None
    check: Any = None
    replay: dict[str, Any] = field(default_factory=dict)
    precision: str = "float64"
    tolerance: float = 1.0
    options: dict[str, Any] = field(default_factory=dict)
    positional: list[str] | None = None
    constants: list[str] = field(default_factory=list)
    inplace: list[str] = field(default_factory=list)
    cast: dict[str, str] = field(default_factory=dict)
    optional_outputs: list[str] = field(default_factory=list)
    axes: list[str] = field(default_factory=list)
    stages: list[str] = field(default_factory=list)
    default_shape: str | None = None
    shapes: dict[Any, Any] = field(default_factory=dict)
    dtypes: list[str] = field(default_factory=lambda: ["bf16", "fp16", "fp32"])
    recipes: dict[Any, Any] = field(default_factory=dict)
    edges: dict[Any, Any] = field(default_factory=dict)
    backends: dict[Any, Any] = field(default_factory=dict)
    baselines: list[str] = field(default_factory=list)


@dataclass
class BackendConfig:
    """backend/NAME.yaml, and an entry of a kernel's `backends`."""

    _target_: str | None = None
    knobs: dict[str, Any] = field(default_factory=dict)
    space: dict[str, Any] = field(default_factory=dict)
    requires: list[str] = field(default_factory=list)
    install: str | None = None
    devices: list[str] = field(default_factory=lambda: ["cuda", "cpu"])
    min_sm: int | None = None
    max_sm: int | None = None
    dtypes: Any = None
    interpreter: str | None = None
    environ: dict[str, Any] = field(default_factory=dict)
    compile_ahead: bool = False
    inplace: list[str] = field(default_factory=list)
    cast: dict[str, str] = field(default_factory=dict)
    adapt_inputs: Any = None
    adapt_outputs: Any = None
    adapt_gradients: Any = None
    metrics: Any = None
    flags: list[str] = field(default_factory=list)


@dataclass
class RecipeConfig:
    """recipe/NAME.yaml, and an entry of a kernel's `recipes`."""

    inputs: dict[str, Any] = field(default_factory=dict)
    scale: float = 1.0
    random_signs: bool = False
    layout: str | None = None
    negative: bool = False
    offset: int = 0
    upstream: str | None = None
    forwards: int = 1


@dataclass
class DtypeConfig:
    torch: str | None = None


@dataclass
class StackConfig:
    """An entry of an experiment's `stacks`."""

    backends: list[str] = field(default_factory=list)
    without: list[str] = field(default_factory=list)


@dataclass
class SamplingConfig:
    warmup_s: float
    budget_s: float
    precision: float
    min_samples: int
    max_samples: int


@dataclass
class WandbConfig:
    mode: str
    project: str | None
    entity: str | None


@dataclass
class Settings:
    """The top-level keys that are not config groups."""

    impl: str | None
    problem: str | None
    inputs: str | None
    baseline: str | None
    device: str
    mode: str
    seed: int
    timeout: float
    budget: float | None
    tuned: str | None
    timer: str
    trace: bool
    counters: bool
    sampling: SamplingConfig
    out: str | None
    resume: bool
    dry_run: bool
    show: list[str]
    in_process: bool
    gpus: int | str
    compile_workers: int | str
    wandb: WandbConfig


for _name, _schema in {
    "settings": Settings,
    "kernel": KernelConfig,
    "backend": BackendConfig,
    "recipe": RecipeConfig,
    "dtype": DtypeConfig,
}.items():
    ConfigStore.instance().store(f"runner_{_name}", _schema, provider="runner")
