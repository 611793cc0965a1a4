"""Picks as a header for C99, C++14 and CUDA."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from truetune.core.config import Config, as_macro
from truetune.formats.marks import NOTE
from truetune.keys.digest import digest
from truetune.ship.axes import kind_of
from truetune.ship.cells import Branch
from truetune.ship.dispatch import Dispatch, DispatchLeaf, identifiers
from truetune.ship.guards import in_c

_TYPES = {bool: "int", int: "long long", float: "double", str: "const char *"}
_MACRO = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Code that ends with its line: every quote and comment is closed, and no backslash or trigraph joins the next line.
_CODE = re.compile(r"""(?!.*\?\?)(?:[^"'\\/]|/(?!\*)|/\*.*?\*/|(?<=\d)'(?=\w)|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)+')*+""")
_PREAMBLE = """\
#ifndef TRUETUNE_CONSTANT
#ifdef __cplusplus
#define TRUETUNE_CONSTANT static constexpr
#define TRUETUNE_FUNCTION static constexpr inline
#else
#define TRUETUNE_CONSTANT static const
#define TRUETUNE_FUNCTION static inline
#endif
typedef const char *truetune_text;
TRUETUNE_FUNCTION int truetune_same(truetune_text truetune_a, truetune_text truetune_b) {
    while (*truetune_a && *truetune_a == *truetune_b) ++truetune_a, ++truetune_b;
    return *truetune_a == *truetune_b;
}
#endif"""


def write_header(jobs: Sequence[Dispatch]) -> str:
    names = identifiers((job.name for job in jobs), ["truetune"])
    body = "\n".join(line for job, name in zip(jobs, names, strict=True) for line in _job(job, name))
    guard = f"TRUETUNE_PICKS_{digest(body)[:12].upper()}"
    return f"/* {NOTE} */\n#ifndef {guard}\n#define {guard}\n\n{_PREAMBLE}\n{body}\n\n#endif\n"


def _job(job: Dispatch, name: str) -> Iterator[str]:
    upper = name.upper()
    yield f"\n/* {_string(job.name)} on {', '.join(map(_string, job.devices))}. Config 0 is the fallback. */"
    yield f"#define {upper}_CONFIGS {len(job.configs)}"
    yield from _arrays(job, name)
    # The prefix keeps an axis clear of keywords and of macros.
    inputs = [f"tt_{each}" for each in identifiers(each.name for each in job.inputs)]
    declared = [
        f"{_TYPES[each.kind]} {spelt}".replace("* ", "*") for each, spelt in zip(job.inputs, inputs, strict=True)
    ]
    yield "\n/* The number of the config to use, or -1 if none keeps the rules and is known to be right. */"
    yield f"TRUETUNE_FUNCTION int {name}_pick({', '.join(declared) or 'void'}) {{"
    yield from (f"    (void){each};" for each in inputs)
    yield from _statements(job, job.tree, inputs, "    ")
    yield "}"
    yield f"\n/* Define {upper}_CONFIG as a config's number to get its parameters as macros. */\n#ifdef {upper}_CONFIG"
    for number, config in enumerate(job.configs):
        yield f"#{'elif' if number else 'if'} {upper}_CONFIG == {number}"
        yield from _macros(config)
    yield f'#else\n#error "{upper}_CONFIG must be from 0 to {len(job.configs) - 1}"\n#endif\n#endif'


def _arrays(job: Dispatch, name: str) -> Iterator[str]:
    """Yield an array for each parameter, with its value in each config."""
    parameters = list(dict.fromkeys(parameter for config in job.configs for parameter in config))
    for parameter, spelt in zip(parameters, identifiers(parameters, ["pick", "config", "configs"]), strict=True):
        values = [config.get(parameter) for config in job.configs]
        values = [as_macro(value) if isinstance(value, tuple) else value for value in values]
        kind = kind_of([value for value in values if value is not None])
        listed = ", ".join("0 /* not set */" if value is None else _literal(kind(value)) for value in values)
        yield f"TRUETUNE_CONSTANT {'truetune_text' if kind is str else _TYPES[kind]} {name}_{spelt}[] = {{{listed}}};"


def _statements(
    job: Dispatch, tree: Branch[DispatchLeaf] | DispatchLeaf, inputs: Sequence[str], indent: str
) -> Iterator[str]:
    if isinstance(tree, DispatchLeaf):
        yield from (f"{indent}if ({in_c(test, inputs, job.inputs)} != 0) return {n};" for test, n in tree.guarded)
        yield f"{indent}return {-1 if tree.otherwise is None else tree.otherwise};"
        return
    name, input = inputs[tree.input], job.inputs[tree.input]
    for value, below in tree.cases:
        if input.kind is str:
            test = f"truetune_same({name}, {_literal(value)})"
        else:
            test = f"{name} {'<' if input.ordered else '=='} {_literal(value)}"
        if isinstance(below, DispatchLeaf) and not below.guarded:
            yield f"{indent}if ({test}) {next(_statements(job, below, inputs, ''))}"
        else:
            yield from (f"{indent}if ({test}) {{", *_statements(job, below, inputs, f"{indent}    "), f"{indent}}}")
    yield from _statements(job, tree.otherwise, inputs, indent)


def _macros(config: Config) -> Iterator[str]:
    """Define each value as the tuning's `-D` did. Text that `-D` could not have taken as code becomes a string."""
    for name, value in config.items():
        if value is not None:
            value = as_macro(value) if isinstance(value, tuple) else value
            bare = isinstance(value, str) and value.expandtabs().isprintable() and _CODE.fullmatch(value)
            macro = name if _MACRO.fullmatch(name) and name != "defined" else f"tt_{identifiers([name])[0]}"
            yield f"#define {macro} {value if bare else _literal(value)}"


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return _string(value)
    return repr(int(value) if isinstance(value, bool) else value)


def _string(text: str) -> str:
    r"""Return a string literal that is safe inside a comment too.

    >>> print(_string('a "b" */'))
    "a \042b\042 \052\057"
    """
    characters = map(chr, text.encode(errors="replace"))
    spelt = (each if " " <= each <= "~" and each not in '"\\?*/' else f"\\{ord(each):03o}" for each in characters)
    return f'"{"".join(spelt)}"'
