"""Labels that say only what differs. What a kernel's cases share is said once, above them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from runner.records.schema import Record

T = TypeVar("T")
Words = dict[str, str]  # by the name of the setting that each spells
# All that `label` reads of a record.
FIELDS = ("kernel", "shape", "dtype", "backend", "baseline", "mode", "recipe", "seed", "variant", "dims", "options")
PATH = re.compile(r"^[/~]|\.\w+:[\w.]+$")


@dataclass(frozen=True)
class Label:
    kernel: str
    shared: str  # by all of the kernel's cases
    group: str  # by those of them that set the same overrides
    case: str  # the rest of what says which inputs these are
    backend: str  # with its knobs, and its sweep where another sweep has the same case
    baseline: str


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Items of equal keys, in the order in which each key first appears."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def joined(*words: str | None) -> str:
    return " ".join(filter(None, words))


def word(key: str, value: Any) -> str:
    """`kernel.options.causal`, True → `causal=true`."""
    return f"{key.rpartition('.')[2]}={str(value).lower() if isinstance(value, bool) else value}"


def common(members: Sequence[Words]) -> Words:
    return {key: text for key, text in members[0].items() if all(other.get(key) == text for other in members)}


def beyond(words: Words, said: Words) -> str:
    return joined(*(text for key, text in words.items() if key not in said))


def short_names(backends: Iterable[str]) -> dict[str, str]:
    """An `impl` keeps its function, its file, and as many folders as tell it from another of the same name."""
    paths = {name: re.split("/(?=.)", name) if PATH.search(name) else [name] for name in backends}
    short: dict[str, str] = {}
    for depth in range(1, max(map(len, paths.values()), default=0) + 1):
        tails = {name: "/".join(parts[-depth:]) for name, parts in paths.items() if name not in short}
        short |= {names[0]: tails[names[0]] for names in grouped(tails, tails.get) if len(names) == 1}
    return short


def launch_name(name: str) -> str:
    """A C++ kernel's name without its type, namespaces and parameters. torch's own are told apart by their functors."""
    if not name.startswith("void ") and "<" not in name:
        return name.partition("(")[0].strip() if name.endswith(")") and not name.startswith("Mem") else name
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    function = re.split(r"[<(]", name)[0].rpartition("::")[2]
    functor = re.search(r"\w*Functor\w*|\w+(?=_kernel_cuda|_kernel_impl\()|\w+Ops", name.partition("<")[2])
    return f"{functor[0]} ({function})" if functor and name.startswith("at::") else function


def case_words(record: Record) -> Words:
    """What sets a case's inputs apart. The baseline is left out, because it is named beside the speed-up."""
    words = {key: record[key] for key in ("shape", "dtype", "mode", "recipe")}
    words = {key: text for key, text in words.items() if (key, text) not in (("mode", "fwd"), ("recipe", "usual"))}
    words["seed"] = record["seed"] and word("seed", record["seed"])
    for key, value in record["variant"].items():
        if key != "baseline" and not key.startswith("backend."):
            words[key] = re.sub(r"=runner\.(\w+\.)+", "=", word(key, value))
    return {key: text for key, text in words.items() if text}


def knob_words(record: Record) -> Words:
    return {key: word(key, value) for key, value in record["variant"].items() if key.startswith("backend.")}


def _distinct_words(records: Sequence[Record]) -> list[Words]:
    """One name can stand for other sizes in another sweep, or in another call of `benchmark`."""
    words = list(map(case_words, records))
    for namesakes in grouped(range(len(records)), lambda i: (records[i]["kernel"], frozenset(words[i].items()))):
        sizes = [{k: word(k, v) for k, v in (records[i]["dims"] | records[i]["options"]).items()} for i in namesakes]
        same = common(sizes)
        for i, own in zip(namesakes, sizes, strict=True):
            words[i] |= {key: text for key, text in own.items() if key not in same}
    return words


def label(records: Sequence[Record], sweeps: Sequence[str] = ()) -> list[Label]:
    """A label for each record, and no two alike. `sweeps` names the sweep of each, if they are from several."""
    names = short_names({record[key] or "" for record in records for key in ("backend", "baseline")})
    words, knobs = _distinct_words(records), list(map(knob_words, records))
    labels: dict[int, Label] = {}
    seen: Counter[Label] = Counter()
    for kernel in grouped(range(len(records)), lambda i: records[i]["kernel"]):
        shared = common([words[i] | knobs[i] for i in kernel])
        for group in grouped(kernel, lambda i: frozenset(words[i].keys() - {"mode", "recipe", "seed"})):
            cases = grouped(group, lambda i: frozenset(words[i].items()))
            said = common([words[i] for i in group]) if len(cases) > 1 else shared
            for case in cases:
                tags = {i: f"({sweeps[i]})" for i in case} if sweeps and len({sweeps[i] for i in case}) > 1 else {}
                for i in case:
                    new = Label(
                        kernel=records[i]["kernel"] or "",
                        shared=beyond(shared, {}),
                        group=beyond(said, shared),
                        case=beyond(words[case[0]], said),
                        backend=joined(names[records[i]["backend"] or ""], beyond(knobs[i], shared), tags.get(i)),
                        baseline=names[records[i]["baseline"] or ""] or str(records[i]["variant"].get("baseline", "")),
                    )
                    seen[new] += 1
                    labels[i] = new if seen[new] == 1 else replace(new, backend=f"{new.backend} #{seen[new]}")
    return [labels[i] for i in range(len(records))]


def reading_order(labels: Sequence[Label]) -> list[int]:
    """Places in `labels`, with the cases of one kernel, of one group and of one set of inputs side by side."""
    return [
        i
        for kernel in grouped(range(len(labels)), lambda i: labels[i].kernel)
        for group in grouped(kernel, lambda i: labels[i].group)
        for case in grouped(group, lambda i: labels[i].case)
        for i in case
    ]
