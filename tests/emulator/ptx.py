"""PTX text to kernels."""

import functools
import re
from dataclasses import dataclass, field

VARIABLE = re.compile(r"\.(shared|local|param)\b(.*?)([\w$]+)\s*(?:\[(\d*)\])?\s*$", re.S)
LABEL = re.compile(r"\s*([\w$]+)\s*:(?!:)")
NAME = re.compile(r"(?<![\w$.%])[%\w$]+")


@dataclass
class Instruction:
    text: str
    guard: str | None
    words: list[str]  # the opcode, split at its dots
    operands: list[str]
    kernel: "Kernel" = field(repr=False)
    step: tuple | None = None  # decoded when first reached


@dataclass
class Variable:
    space: str
    align: int
    size: int


@dataclass
class Kernel:
    parameters: list[str] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)  # of registers, in bytes; 0 for a predicate
    labels: dict[str, int] = field(default_factory=dict)
    code: list[Instruction] = field(default_factory=list)


def split(text):
    """At the commas outside brackets."""
    return [part.strip() for part in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", text) if part.strip()]


def _variable(text):
    space, attributes, name, count = VARIABLE.search(text).groups()
    size = int(re.search(r"\.[bsuf](\d+)", attributes)[1]) // 8
    align = None if ".ptr" in attributes else re.search(r"\.align\s+(\d+)", attributes)
    return name, Variable(space, int(align[1]) if align else size, size * (1 if count is None else int(count or 0)))


def _statements(body):
    """Braces, labels and statements, up to the brace that closes the body."""
    place = depth = 0
    while True:
        place = re.compile(r"\s*").match(body, place).end()
        if body[place] in "{}":
            depth += 1 if body[place] == "{" else -1
            yield body[place]
            place += 1
            if not depth:
                return
        elif label := LABEL.match(body, place):
            yield label[1] + ":"
            place = label.end()
        else:
            end = body.index(";", place)
            yield body[place:end].strip()
            place = end + 1


def _read_body(kernel, body):
    scopes, waiting = [], []  # an inner scope's names get a suffix
    for number, text in enumerate(_statements(body)):
        if text == "{":
            scopes.append((f"${number}" if scopes else "", set()))
        elif text == "}":
            scopes.pop()
        elif text.endswith(":"):
            scopes[-1][1].add(text[:-1])
            kernel.labels[text[:-1] + scopes[-1][0]] = len(waiting)
        elif text.startswith(".reg"):
            kind, names = re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S).groups()
            width = 0 if kind == "pred" else int(re.search(r"\d+", kind)[0]) // 8 * (2 if "x2" in kind else 1)
            for entry in split(names):
                stem, _, count = entry.rstrip(">").partition("<")
                for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
                    scopes[-1][1].add(name)
                    kernel.widths[name + scopes[-1][0]] = width
        elif text.startswith((".shared", ".local")):
            kernel.variables.update([_variable(text)])
        elif text and not text.startswith("."):
            waiting.append((text, scopes[1:]))
    for text, inner in waiting:
        for suffix, names in reversed(inner):
            text = NAME.sub(lambda m, suffix=suffix, names=names: m[0] + suffix * (m[0] in names), text)
        guard, opcode, operands = re.match(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", text, re.S).groups()
        kernel.code.append(Instruction(text, guard, opcode.split("."), split(operands), kernel))


@functools.lru_cache(maxsize=16)
def parse(text):
    """The module's kernels by name."""
    text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", text, flags=re.M)
    shared = dict(map(_variable, re.findall(r"^(?:\.\w+\s+)?\.shared\b[^;]*", text, re.M)))
    kernels = {}
    for entry in re.finditer(r"\.entry\s+([\w$]+)\s*\((.*?)\)[^{;]*(?=\{)", text, re.S):
        parameters = dict(map(_variable, filter(str.strip, entry[2].split(","))))
        kernels[entry[1]] = kernel = Kernel(list(parameters), parameters | shared)
        _read_body(kernel, text[entry.end() :])
    return kernels
