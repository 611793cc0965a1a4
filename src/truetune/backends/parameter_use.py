"""Finding the parameters that cannot change what a source compiles to."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from truetune.backends.sources import Sources, without_comments
from truetune.core.errors import nearest

IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(if|ifn?def|endif|define|undef)\b[ \t]*(\w*)", re.MULTILINE)


def idle_parameters(sources: Sources, parameters: Collection[str], settings: Sequence[Any]) -> Iterator[str]:
    """Yield a warning for each. `settings` are texts and functions, such as the grid, that may use them too."""
    file, words = sources.main.name, set(IDENTIFIER.findall(sources.code()))
    for setting in settings:
        words |= set(getattr(getattr(setting, "__code__", None), "co_varnames", IDENTIFIER.findall(str(setting))))
    overridden = always_defined(without_comments(sources.files[sources.main].decode(errors="replace")))
    for name in parameters:
        if name not in words:
            hint = nearest(name, words - set(parameters))
            yield f"{file} never mentions the parameter {name}, so it changes nothing.{hint}"
        elif name in overridden:
            yield (
                f"{file} has its own #define {name}, which overrides the parameter, so every config gets that value. "
                f"Put it between #ifndef {name} and #endif."
            )


def always_defined(code: str) -> set[str]:
    """Return the macros that are defined outside every conditional, and never undefined.

    >>> always_defined("#ifndef A\\n#define A 1\\n#endif\\n#define B 2")
    {'B'}
    """
    depth, defined, undefined = 0, set(), set()
    for directive, name in _DIRECTIVE.findall(code):
        depth += directive.startswith("if") - (directive == "endif")
        if directive == "undef":
            undefined.add(name)
        elif directive == "define" and depth == 0:
            defined.add(name)
    return defined - undefined
