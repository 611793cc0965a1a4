"""Which files a source includes: by a scan of its text that ignores `#if`, or as a compiler lists them."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

_INCLUDE = re.compile(
    r'(?:#\s*(?:include|include_next|(embed))\b|__has_include(?:_next)?\s*\()\s*(?:(["<])([^">\n]+)[">]|[A-Za-z_])'
)
_ASSEMBLER_INCLUDE = re.compile(r'\.(?:incbin|include)\s*\\"([^"\\]+)\\"')


class Include(NamedTuple):
    name: str  # empty if a macro gives it
    is_quoted: bool
    is_data: bool


def includes_in(code: str) -> list[Include]:
    """Return what a text includes, embeds or asks for with `__has_include`.

    >>> [each.name for each in includes_in('#include <a.h>\\n#if __has_include("b.h")\\n#include MACRO')]
    ['a.h', 'b.h', '']
    """
    directives = _INCLUDE.findall(re.sub(r"\\(\r\n?|\n)", "", code))
    found = [Include(name, mark == '"', bool(embedded)) for embedded, mark, name in directives]
    return found + [Include(name, is_quoted=False, is_data=True) for name in _ASSEMBLER_INCLUDE.findall(code)]


def with_skipped_includes(listed: Iterable[Path], folders: Sequence[str]) -> list[Path]:
    """Add to the files of one build the headers that it skips by an #if, since another config may include them."""
    pending = [os.fspath(path) for path in listed]  # as texts, since a library has thousands of includes
    known, searched = set(pending), set[str]()
    while pending:
        path = pending.pop()
        with open(path, "rb") as file:
            includes = includes_in(os.fsdecode(file.read()))
        names = {each.name for each in includes}
        places = [(os.path.dirname(path), each.name) for each in includes if each.is_quoted]
        places += [(folder, name) for name in names - searched for folder in folders]
        searched |= names
        candidates = {os.path.normpath(os.path.join(*place)) for place in places}
        found = set(filter(os.path.isfile, candidates - known))
        known |= found
        pending += found
    return [Path(each) for each in known]


def files_in_makefile(rules: bytes, folder: Path) -> list[Path]:
    """Return the existing files that have an empty rule, as `-M -MP` and a linker write one for each file they read."""
    names = re.findall(r"(?m)^(\S.*):$", os.fsdecode(rules))
    found = (folder / re.sub(r"\\([ #:])|\$(\$)", r"\1\2", name) for name in dict.fromkeys(names))
    return [path for path in found if os.path.isfile(path)]
