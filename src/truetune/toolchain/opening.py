"""Where a config's macros go among a source's includes, so that a parameter such as T cannot break a library."""

import os
import re
from collections.abc import Mapping, Sequence

from truetune.toolchain.sources import Sources

_LIBRARY = (
    rb"(?:cub|cuda|thrust|sys)/.*?|cu(?:da|blas|rand|sparse|fft|solver|dnn|Complex)\w*\.h|cooperative_groups.*?|\w+"
    rb"|(?:std\w+|math|float|limits|assert|string|time|unistd|mma|omp)\.h"
)
_OPENING = re.compile(rb"(?:\s*(?://.*|/\*(?s:.*?)\*/|#\s*include\s*<(?:%s)>))*" % _LIBRARY)
_LIBRARY_MACROS = ("CUB_", "THRUST_", "CCCL_", "_", "LIBCUDACXX_", "NDEBUG", "CUDA_API_")


def opening_of(sources: Sources) -> bytes:
    """Return the start of the main file, as far as it only includes the headers of C, C++ and CUDA."""
    found = _OPENING.match(sources.files[sources.main])
    opening = found[0] if found else b""
    own, folders = sources.own_files(), (sources.main.parent, *sources.folders)
    for include in re.finditer(rb"(?m)#\s*include\s*<([^>]*)>", opening):
        # The user's own header may be named like a library's, and must see the parameters.
        if any(folder / os.fsdecode(include[1]) in own for folder in folders):
            found = _OPENING.match(opening[: include.start()])
            return found[0] if found else b""
    return opening


def split_macros(macros: Mapping[str, str], flags: Sequence[str]) -> tuple[dict[str, str], str]:
    """Return the macros that must be defined before the opening, and lines that define the others after it."""
    forced = any(flag.startswith(("-include", "--pre-include")) for flag in flags)
    early = {macro: value for macro, value in macros.items() if forced or macro.startswith(_LIBRARY_MACROS)}
    late = (f"#define {macro} {' '.join(macros[macro].splitlines())}\n" for macro in macros if macro not in early)
    return early, "".join(late)
