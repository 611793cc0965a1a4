"""A snapshot of a kernel's source and all that it includes.

Builds read the snapshot and not the user's folders. So an edit during a run cannot mix two versions, and a builder
needs no shared disk. Includes are found by a scan that ignores `#if`, because the snapshot must serve every config.
"""

import copy
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from truetune.core.errors import InputError
from truetune.core.faults import stop_if_raised
from truetune.core.paths import similar_file, tidy
from truetune.core.text import decoded
from truetune.keys.digest import digest
from truetune.toolchain.includes import includes_in

_COMMENT = re.compile(r"""//(?:[^\r\n]*\\(?:\r\n?|\n))*+[^\r\n]*|/\*.*?\*/|("(?:\\.|[^"\\\r\n])*"|'\\?"')""", re.DOTALL)
SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def", ".c", ".cc", ".cpp", ".cxx", ".cu")
_IN_CCCL = "cub/config.cuh", "thrust/detail/config.h", "cuda/std/detail/__config"  # their other headers include these
# Where a macro names an include, the snapshot takes the sources nearby: so many files, down to so many folders.
_MOST_NEARBY, _DEEPEST = 2000, 3


def read_source(path: Path) -> bytes:
    """Return a source file in UTF-8, with no byte-order mark. Stray bytes, as in a Latin-1 comment, are kept."""
    try:
        return decoded(_read(path), "surrogateescape").encode(errors="surrogateescape")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not {error.encoding.upper()} text at byte {error.start:,}. Save it in UTF-8."
        ) from None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        stop_if_raised(error)
        hint = similar_file(path) if isinstance(error, FileNotFoundError) else ""
        hint = hint or " Paths are relative to the job's file."
        raise InputError(f"{path} cannot be read: {error.strerror}.{hint}") from None


class Sources:
    """The snapshot. `files` holds each file's bytes under the path by which it is included.

    `elsewhere` names the includes that `folders` lack, and `quoted` those in double quotes that were found.
    """

    def __init__(self, main: Path, others: Iterable[Path], folders: Sequence[Path], text: bytes | None = None) -> None:
        """`text` is generated source, which stands for a `main` that is not on disk."""
        self.main, self.folders, self._text = main, folders, text
        self.is_generated = text is not None
        self.files: dict[Path, bytes] = {}
        self.elsewhere: set[str] = set()
        self.quoted: set[str] = set()
        self._code: dict[Path, str] = {}
        self._has_computed_include = False
        self._real_folders: set[Path] = set()
        self._links: dict[Path, Path] = {}  # where each link really is, and where it leads in the end
        self._real_files: dict[Path, tuple[bytes, int]] = {}  # with the time of the last change
        self._root: tempfile.TemporaryDirectory[str] | None = None
        for folder in filter(os.path.isdir, folders):
            self._real_folders.add(self._follow(folder))
        self.add([*others, main])

    def add(self, paths: Iterable[Path]) -> None:
        """Take in these files, and all that they include."""
        pending = list(paths)
        while pending:
            spelt = pending.pop()
            path = tidy(spelt)
            if path in self.files:
                self._keep(spelt, self.files[path])  # this spelling may lead through other links
                continue
            self._keep(spelt, self._text if self._text and path == self.main else read_source(path))
            self._code[path] = self._without_comments(os.fsdecode(self.files[path]))
            pending += self._included(self._code[path], path.parent)

    def with_main(self, text: bytes) -> "Sources":
        """Return a snapshot with another text in place of the one that was given, and with what that includes."""
        other = copy.copy(self)
        vars(other).update({name: copy.copy(each) for name, each in vars(self).items() if name != "_root"})
        other._text, other._root = text, None
        del other.files[self.main], other._real_files[other._follow(self.main)], other._code[self.main]
        other.add([self.main])
        return other

    def _without_comments(self, text: str) -> str:
        return without_comments(text)

    def _included(self, code: str, beside: Path) -> Iterator[Path]:
        for name, is_quoted, is_data in includes_in(code):
            if name:
                found = [folder / name for folder in (beside, *self.folders) if os.path.isfile(folder / name)]
                if not found:
                    self.elsewhere.add(name)
                elif is_quoted:
                    self.quoted.add(name)
                for path in found:
                    if is_data:  # it must keep its bytes
                        self._keep(path, _read(path))
                    else:
                        yield path
            elif not self._has_computed_include:  # a macro could name any file nearby
                self._has_computed_include = True
                yield from (each for folder in (self.main.parent, *self.folders) for each in _sources_in(folder))

    def _keep(self, path: Path, data: bytes) -> None:
        self.files[tidy(path)] = data
        self._real_files.setdefault(self._follow(path), (data, 0 if data is self._text else path.stat().st_mtime_ns))

    def _follow(self, path: Path) -> Path:
        """Return where a path really leads, and note the folders and links on the way."""
        real = Path(path.anchor)
        for part in path.parts[1:]:
            self._real_folders.add(real)
            real = real.parent if part == ".." else real / part
            if real.is_symlink():
                real = self._links.setdefault(real, real.resolve())
        return real

    def fingerprint(self) -> str:
        """Return a hash that survives moving the whole project."""
        files = sorted((os.path.relpath(path, self.main.parent), data) for path, data in self.files.items())
        return digest(self.main.name, files)

    def code(self) -> str:
        """Return all the text, without comments."""
        return "\n".join(self._code.values())

    def main_code(self) -> str:
        """Return the main file's text, without comments."""
        return self._code[self.main]

    def own_files(self) -> set[Path]:
        """Return the files that are no part of a copy of CCCL in the include folders."""
        copies = [each for each in self.folders if any(each / name in self.files for name in _IN_CCCL)]
        theirs = tuple(f"{folder}/{name}/" for folder in copies for name in ("cub", "thrust", "cuda", "nv"))
        return {path for path in self.files if path == self.main or not str(path).startswith(theirs)}

    def own_code(self) -> str:
        """Return the text of `own_files`, without comments."""
        own = self.own_files()
        return "\n".join(code for path, code in self._code.items() if path in own)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_root": None}  # each process unpacks its own

    def unpack(self) -> Path:
        """Write the snapshot once for this process, and return the folder that stands for the root."""
        if self._root is None:
            root = tempfile.TemporaryDirectory(prefix="truetune-")
            self.write_to(Path(root.name))
            self._root = root
        return Path(self._root.name)

    def write_to(self, root: Path) -> None:
        def copy_of(path: Path) -> Path:
            inside = Path(root, *path.parts[1:])
            inside.parent.mkdir(parents=True, exist_ok=True)
            return inside

        for folder in self._real_folders:
            copy_of(folder).mkdir(exist_ok=True)
        for link, target in self._links.items():
            copy_of(link).symlink_to(os.path.relpath(target, link.parent))
        for path, (data, changed_ns) in self._real_files.items():
            file = copy_of(path)
            file.write_bytes(data)
            os.utime(file, ns=(changed_ns, changed_ns))  # for `#pragma once`, gcc tells equal files apart by this


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or " ", text)


def _sources_in(folder: Path) -> Iterator[Path]:
    def walk() -> Iterator[Path]:
        for parent, children, names in os.walk(folder):
            deep = len(Path(parent).parts) - len(folder.parts) >= _DEEPEST
            children[:] = [] if deep else sorted(child for child in children if not child.startswith("."))
            yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names) if name.endswith(SUFFIXES)))

    return islice(walk(), _MOST_NEARBY)
