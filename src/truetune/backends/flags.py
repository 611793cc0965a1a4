"""Compiler flags, and the files and folders that they name."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.backends.sources import SUFFIXES
from truetune.core.errors import InputError

_FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter", "--include-path=")
_FILE_FLAGS = ("-include", "-imacros", "--pre-include=")
_LIBRARY_SUFFIXES = (".a", ".o", ".so")
_WITH_VALUE = ("-D", "-U", "-l")  # the next word, which is no path


@dataclass(frozen=True)
class Flag:
    """`text`, followed by a path if it names one. `kind` is folder, source, library or libraries (a folder of them)."""

    text: str
    path: Path | None = None
    kind: str = ""

    def spelled(self, root: str) -> str:
        """Return the flag for a compiler that finds the snapshot of the sources under `root`."""
        if self.path is None:
            return self.text
        return f"{self.text}{root if self.kind in ('folder', 'source') else ''}{self.path}"


def parse_flags(given: Any, base: Path) -> list[Flag]:
    """Return flags with their paths made absolute. A string is split as a shell would, and never run by one."""
    try:
        words = iter(shlex.split(given) if isinstance(given, str) else [os.fsdecode(word) for word in given])
    except (TypeError, ValueError):
        raise InputError(f'flags must be a list of strings, such as ["-O2"], not {given!r}.') from None
    flags = []
    for word in words:
        prefix = next((each for each in (*_FOLDER_FLAGS, *_FILE_FLAGS, "-L") if word.startswith(each)), None)
        if prefix:
            name = word.removeprefix(prefix) or next(words, "")
            path = Path(os.path.normpath(base / name))
            kind = "folder" if prefix in _FOLDER_FLAGS else "libraries" if prefix == "-L" else "source"
            flags.append(Flag(prefix, path, kind) if os.path.exists(path) or kind != "source" else Flag(prefix + name))
        elif word in _WITH_VALUE:
            flags.append(Flag(word + next(words, "")))
        elif not word.startswith("-") and word.endswith(SUFFIXES + _LIBRARY_SUFFIXES):
            flags.append(
                Flag("", Path(os.path.normpath(base / word)), "source" if word.endswith(SUFFIXES) else "library")
            )
        else:
            flags.append(Flag(word))
    return flags


def paths(flags: Iterable[Flag], kind: str) -> list[Path]:
    return [flag.path for flag in flags if flag.path and flag.kind == kind]


def libraries(flags: list[Flag]) -> list[Path]:
    """Return the user's own libraries that the flags link."""
    names = [f"lib{flag.text[2:]}{suffix}" for flag in flags if flag.text.startswith("-l") for suffix in (".a", ".so")]
    names += [flag.text[3:] for flag in flags if flag.text.startswith("-l:")]
    named = [folder / name for folder in paths(flags, "libraries") for name in names]
    return [path for path in (*paths(flags, "library"), *named) if path.is_file()]
