"""A snapshot of a kernel's source and all that it includes.

Builds read the snapshot and never the user's folders. So an edit in mid-run cannot mix two versions, a builder
needs no shared disk, and a file that the scan missed is a compile error rather than a stale result.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from truetune.core.digest import digest
from truetune.core.errors import InputError
from truetune.core.paths import similar_file

_INCLUDE = re.compile(
    r'(?:#\s*(?:include|include_next|embed)\b|__has_include\s*\()\s*(?:["<]([^">\n]+)[">]|([A-Za-z_]))'
)
_COMMENT = re.compile(r"""//(?:[^\n]*\\\r?\n)*[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'\\?"')""", re.DOTALL)
SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".def", ".c", ".cc", ".cpp", ".cxx", ".cu")
_MOST_NEARBY, _DEEPEST = 2000, 3


def read_source(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        hint = isinstance(error, FileNotFoundError) and similar_file(path)
        hint = hint or " Paths are relative to the job's file."
        raise InputError(f"{path} cannot be read: {error.strerror}.{hint}") from None
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return data.decode("utf-16", errors="replace").encode()
    return data.removeprefix(b"\xef\xbb\xbf")


class Sources:
    def __init__(self, main: Path, others: Iterable[Path], folders: Sequence[Path]) -> None:
        self.main, self._folders = main, folders
        self.files: dict[Path, bytes] = {}
        self._code: list[str] = []
        self._root: tempfile.TemporaryDirectory[str] | None = None
        pending, computed = [*others, main], False
        while pending:
            path = pending.pop()
            if path not in self.files:
                self.files[path] = read_source(path)
                self._code.append(without_comments(os.fsdecode(self.files[path])))
                for name, by_macro in _INCLUDE.findall(re.sub(r"\\\r?\n", "", self._code[-1])):
                    pending += self._find(name, path.parent) if name else []
                    if by_macro and not computed:  # it could name any file nearby
                        computed = True
                        pending += [each for folder in (main.parent, *folders) for each in _sources_in(folder)]

    def _find(self, name: str, beside: Path) -> list[Path]:
        candidates = (Path(os.path.normpath(folder / name)) for folder in (beside, *self._folders))
        return [path for path in candidates if os.path.isfile(path)]

    def fingerprint(self) -> str:
        """Return a hash that survives moving the whole project."""
        files = sorted((os.path.relpath(path, self.main.parent), data) for path, data in self.files.items())
        return digest(self.main.name, files)

    def code(self) -> str:
        """Return all the text, without comments."""
        return "\n".join(self._code)

    def unpack(self) -> Path:
        """Write the snapshot once for this process, and return the folder that stands for the root."""
        if self._root is None:
            root = tempfile.TemporaryDirectory(prefix="truetune-")
            for folder in self._folders:
                Path(root.name, *folder.parts[1:]).mkdir(parents=True, exist_ok=True)
            for path, data in self.files.items():
                copy = Path(root.name, *path.parts[1:])
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(data)
            self._root = root
        return Path(self._root.name)


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or " ", text)


def _sources_in(folder: Path) -> Iterator[Path]:
    def walk() -> Iterator[Path]:
        for parent, children, names in os.walk(folder):
            deep = len(Path(parent).parts) - len(folder.parts) >= _DEEPEST
            children[:] = [] if deep else sorted(child for child in children if not child.startswith("."))
            yield from (
                path for name in sorted(names) if name.endswith(SUFFIXES) and (path := Path(parent, name)).is_file()
            )

    return islice(walk(), _MOST_NEARBY)
