"""How a source uses the parameters: which of them cannot be macros, and which change nothing."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from truetune.core.errors import nearest
from truetune.core.notices import Kind, Notice
from truetune.toolchain.sources import Sources

IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(if|ifn?def|endif|define|undef)\b[ \t]*(\w*)", re.MULTILINE)


def idle_parameters(sources: Sources, parameters: Collection[str], settings: Sequence[Any]) -> Iterator[Notice]:
    """Yield a notice for each parameter that changes nothing.

    `settings` are texts and functions, such as the grid, that may use a parameter too.
    """
    file, words = sources.main.name, set(IDENTIFIER.findall(sources.code())) | _words_of(settings)
    overridden = always_defined(sources.main_code())
    for name in parameters:
        if name not in words:
            hint = nearest(name, words - set(parameters))
            yield Notice(Kind.UNUSED_BY_SOURCE, file=file, name=name, hint=hint)
        elif name in overridden:
            yield Notice(Kind.OVERRIDDEN_MACRO, file=file, name=name)


def template_parameters(code: str) -> set[str]:
    """Return the names that templates declare. A macro of such a name would overwrite the declaration.

    >>> sorted(template_parameters("template <class T, int N = 4> void f();"))
    ['N', 'T']
    """
    lists = re.findall(r"\btemplate\s*<([^<>]*)>", code)
    return {name for each in lists for name in re.findall(r"[\w*&]\s+(\w+)\s*(?:=[^,]*)?(?:,|$)", each)}


def assigned(names: Collection[str], code: str) -> set[str]:
    """Return the names to which generated source gives a value itself, so that they cannot be macros either."""
    return {name for name in names if re.search(rf"#\s*(define|pragma)\s+{name}\b|\b{name}\s*=(?!=)", code)}


def hidden_macros(sources: Sources, templated: Collection[str], settings: Sequence[Any]) -> Iterator[Notice]:
    """Yield a notice for each template parameter that an #if tests as a macro, unless `settings` pass it on."""
    for name in sorted(set(templated) - _words_of(settings)):
        if re.search(rf"#[ \t]*(?:el)?if.*\b{name}\b", sources.own_code()):
            yield Notice(Kind.HIDDEN_MACRO, file=sources.main.name, name=name)


def _words_of(settings: Sequence[Any]) -> set[str]:
    """Return the words in texts, and the names of functions' variables."""
    return {
        word
        for setting in settings
        for word in getattr(getattr(setting, "__code__", None), "co_varnames", IDENTIFIER.findall(str(setting)))
    }


def always_defined(code: str) -> set[str]:
    """Return the macros that are defined outside every conditional, and never undefined.

    >>> always_defined("#ifndef A\\n#define A 1\\n#endif\\n#define B 2")
    {'B'}
    """
    depth, defined, undefined = 0, set(), set()
    for directive, name in _DIRECTIVE.findall(code):
        if directive.startswith("if"):
            depth += 1
        elif directive == "endif":
            depth -= 1
        elif directive == "undef":
            undefined.add(name)
        elif directive == "define" and depth == 0:
            defined.add(name)
    return defined - undefined
