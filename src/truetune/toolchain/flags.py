"""Compiler flags, and the files and folders that they name."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.core.errors import InputError
from truetune.core.paths import tidy
from truetune.toolchain.sources import SUFFIXES, read_source

_KINDS_OF_PATH = {  # the flags that name a path, each with the `Flag.kind` of that
    **dict.fromkeys(("-I", "-isystem", "-iquote", "-idirafter", "--include-path="), "folder"),
    **dict.fromkeys(("-include", "-imacros", "--pre-include="), "source"),
    "-L": "input",
}
_OTHER_SPELLING = re.compile(r"^(--include-path|--pre-include)\Z|^-include=")  # of those flags, as NVRTC allows
_LIBRARY_SUFFIXES = (".a", ".o", ".so")
_WITH_VALUE = ("-D", "-U", "-l")  # these take the next word, which is no path
# Options whose next word is no input, even if a file has that name.
_BEFORE_NO_INPUT = re.compile(r"-[xzueho]|-M[FTQ]|--?(param|Map|soname|wrap|defsym|target)")
# An input of the compiler or linker that is no source, alone or after its option.
_INPUT = re.compile(
    r"(-[BLT]|--?(?:specs|config|sysroot|script|version-script|dynamic-list|library-path|rpath)="
    r"|-f(?:plugin|auto-profile|profile(?:-instr|-sample)?-use)=|)([^-].*)"
)
_SYSTEM_HEADERS = Path("/usr/include")  # the compiler keeps it last in its search, which it would not do for a copy
_DEEPEST = 32  # how far files of flags may name one another before that counts as a circle


@dataclass(frozen=True)
class Flag:
    """`text`, followed by a path if it names one.

    `kind` is "source" or "folder" for what the snapshot holds, and "input" for what a build reads where it is.
    """

    text: str
    path: Path | None = None
    kind: str = ""

    def spelled(self, root: str) -> str:
        """Return the flag for a compiler that finds the snapshot of the sources under `root`."""
        if self.path is None:
            return self.text
        is_in_snapshot = self.kind != "input" and self.path != _SYSTEM_HEADERS
        return f"{self.text}{root if is_in_snapshot else ''}{self.path}"


def parse_flags(given: Any, base: Path, read: Callable[[Path], bytes] = read_source) -> list[Flag]:
    """Return flags with their paths made absolute, and each `@file` replaced by the flags in it.

    A string is split as a shell would, and never run by one.
    """
    try:
        listed = shlex.split(given) if isinstance(given, str) else [os.fsdecode(word) for word in given]
    except (TypeError, ValueError):
        raise InputError(f'flags must be a list of strings, such as ["-O2"], not {given!r}.') from None
    flags: list[Flag] = []
    words, previous = _expanded(listed, base, read), ""
    for word in words:
        word = _OTHER_SPELLING.sub(lambda found: f"{found[1]}=" if found[1] else "-include", word)
        prefix = next((each for each in _KINDS_OF_PATH if word.startswith(each)), None)
        if word.startswith("-Wl,") or word == "-Xlinker":
            pieces = word.split(",")[1:] if word != "-Xlinker" else [next(words, "")]
            for_linker = []
            for piece in _expanded(pieces, base, read):
                for_linker.append(_input(piece, previous, base))
                previous = piece
            if for_linker == list(map(Flag, pieces)) and word != "-Xlinker":
                flags.append(Flag(word))
            else:
                flags += [each for flag in for_linker for each in (Flag("-Xlinker"), flag)]
            continue
        if prefix:
            name = word.removeprefix(prefix) or next(words, "")
            path = tidy(base / name)
            kind = _KINDS_OF_PATH[prefix]
            flags.append(Flag(prefix, path, kind) if os.path.exists(path) or kind != "source" else Flag(prefix + name))
        elif word in _WITH_VALUE:
            flags.append(Flag(word + next(words, "")))
        elif not word.startswith("-") and word.endswith(SUFFIXES + _LIBRARY_SUFFIXES):
            flags.append(Flag("", tidy(base / word), "source" if word.endswith(SUFFIXES) else "input"))
        else:
            flags.append(_input(word, previous, base))
        previous = word
    return flags


def _expanded(words: Iterable[str], base: Path, read: Callable[[Path], bytes], depth: int = 0) -> Iterator[str]:
    for word in filter(None, words):
        if "\0" in word:
            raise InputError(f"flags cannot hold a NUL character, as {word!r} does.")
        if not word.startswith("@"):
            yield word
            continue
        path = tidy(base / word[1:])
        if depth > _DEEPEST:
            raise InputError(f"the file of flags {path} names itself, directly or through another. Remove that line.")
        text = os.fsdecode(read(path))
        try:
            inner = shlex.split(text)
        except ValueError as error:
            raise InputError(f"the file of flags {path} cannot be split into words: {str(error).lower()}.") from None
        yield from _expanded(inner, base, read, depth + 1)


def _input(word: str, previous: str, base: Path) -> Flag:
    """Return a word as a flag, with a path if it names an input that exists."""
    named = not _BEFORE_NO_INPUT.fullmatch(previous) and _INPUT.fullmatch(word)
    if named and os.path.exists(base / named[2]):
        return Flag(named[1], tidy(base / named[2]), "input")
    return Flag(word)


def paths(flags: Iterable[Flag], kind: str) -> list[Path]:
    return [flag.path for flag in flags if flag.path and flag.kind == kind]


def folders_in(variable: str) -> list[Path]:
    """Return the folders of a search path such as CPATH. As for gcc, an empty entry is the working folder."""
    listed = os.environ.get(variable)
    return [tidy(Path(each).absolute()) for each in listed.split(os.pathsep)] if listed else []


def definitions(macros: Mapping[str, str]) -> list[str]:
    return [f"-D{name}={value}" for name, value in macros.items()]
