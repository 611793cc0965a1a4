"""Noting which of the user's files this process and its workers read, so that an edit of any is noticed.

Each process appends to one journal as it reads, so a crash loses nothing. The notes come from Python's audit events,
which show the files that Python opens, imports or passes to a program, but not those that compiled code opens.
"""

import functools
import json
import os
import re
import shlex
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import IntFlag
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, NamedTuple

from truetune.core.paths import cache_folder
from truetune.core.users_code import is_users

Stamp = list[int] | None  # changes whenever a file does. None if the file does not exist
Stamps = dict[str, Stamp]  # by path
_File = str | bytes | os.PathLike[str]

_EVENTS = frozenset({"open", "import", "ctypes.dlopen", "os.rename", "subprocess.Popen", "os.system"})
_SOURCES, _HEADERS = (".c", ".cc", ".cpp", ".cu"), (".h", ".hpp", ".cuh")  # a source may include any header beside it
_COMPILED = ".so", ".cubin", ".ptx", ".fatbin"
_HASH = re.compile(r"[A-Za-z0-9]{32}")  # in a path, it marks a cache whose files are named for what they hold
_OUTDATED = [-1]  # equals no file's stamp

journal: str | None = None
_is_ignored = ContextVar("is_ignored", default=False)
_lasting = 0  # how many `lasting` blocks are open. Unlike a context variable, this covers the user's threads too


class _Use(IntFlag):
    READ = 1
    WRITE = 2


_USES = {os.O_RDONLY: _Use.READ, os.O_WRONLY: _Use.WRITE}


class _Entry(NamedTuple):
    path: str
    stamp: Stamp
    use: int
    is_lasting: bool


class Used(NamedTuple):
    read: Stamps  # each file as it was when it was first read or, if it was also written, as it is now
    lasting: Stamps  # the files of `read` that went into something that is kept from one verdict to the next
    written: Stamps  # each file as it is now


def stamp_of(path: str) -> Stamp:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns] if stat.S_ISREG(found.st_mode) else None


def changed(stamps: Stamps) -> list[str]:
    """Return the files that no longer have these stamps."""
    return [path for path, stamp in stamps.items() if stamp_of(path) != stamp]


def start(path: str) -> None:
    """Write to this journal from now on, as will the workers that this process starts."""
    global journal
    journal = path
    _add_audit_hook()


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)


@contextmanager
def journaled(path: Path) -> Iterator[None]:
    """Keep a journal at `path` inside the block, unless there already is one."""
    global journal
    before = journal
    start(before or str(path))
    try:
        yield
    finally:
        journal = before


def has_loaded_code_built_since(time_ns: int) -> bool:
    """Return whether any process has loaded compiled code from a file that has changed since `time_ns`.

    Files that are named by a hash do not count, since no other build can replace them.
    """
    if not journal or not os.path.exists(journal):
        return False
    with ignored(), open(journal) as file:
        entries = _entries(file)
    loaded = (each for each in entries if each.use & _Use.READ and each.path.endswith(_COMPILED))
    return any(each.stamp and each.stamp[-1] >= time_ns and not _HASH.search(each.path) for each in loaded)


def _entries(lines: Iterable[str]) -> list[_Entry]:
    """Return a journal's entries, without a last line that is still being written."""
    return [_Entry(*json.loads(line)) for line in lines if line.endswith("\n")]


def collect(path: Path) -> Used:
    """Empty a journal, and return what it held."""
    with path.open("a+") as file:
        file.seek(0)
        entries = _entries(file)
        file.truncate(0)
    written = {each.path: stamp_of(each.path) for each in entries if each.use & _Use.WRITE}
    entries = [each for each in entries if each.use & _Use.READ]
    read = {each.path: written.get(each.path, each.stamp) for each in reversed(entries)}
    read |= {each.path: _OUTDATED for each in entries if each.stamp == _OUTDATED}
    return Used(read, {each.path: read[each.path] for each in entries if each.is_lasting}, written)


@contextmanager
def lasting() -> Iterator[None]:
    """What is read inside the block goes into something that is kept, such as a case."""
    global _lasting
    _lasting += 1
    try:
        yield
    finally:
        _lasting -= 1


@contextmanager
def ignored() -> Iterator[None]:
    """What this thread reads inside the block is not noted."""
    token = _is_ignored.set(True)
    try:
        yield
    finally:
        _is_ignored.reset(token)


def note(file: _File, is_outdated: bool = False) -> None:
    """Note a file that is about to be read. `is_outdated` says that an earlier version of it is used instead."""
    _note(file, _Use.READ, is_outdated)


def _note(file: _File, use: _Use, is_outdated: bool = False) -> None:
    if not journal or _is_ignored.get():
        return
    with ignored(), suppress(OSError, ValueError):
        path = Path(os.path.abspath(os.fsdecode(file)))
        if path.parent.name == "__pycache__" or (sys.pycache_prefix and path.is_relative_to(sys.pycache_prefix)):
            if use & _Use.WRITE:
                return
            path = Path(source_from_cache(str(path)))
        ours = f"{os.environ.get('TMPDIR', journal)}/", f"{cache_folder()}/"  # a worker's TMPDIR is its own
        if str(path).startswith(("/proc/", "/sys/", *ours)) or not is_users(str(path)):
            return
        if path.exists() and not path.is_file():
            return
        entries = [_Entry(str(path), _OUTDATED if is_outdated else stamp_of(str(path)), use, _lasting > 0)]
        if path.suffix in _SOURCES and use is _Use.READ and path.is_file():
            headers = (str(each) for each in path.parent.iterdir() if each.suffix in _HEADERS)
            entries += [_Entry(each, stamp_of(each), use, _lasting > 0) for each in headers]
        with open(journal, "a") as opened:
            opened.write("".join(json.dumps(each) + "\n" for each in entries))


def _on_audit_event(event: str, values: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not journal:
        return
    with suppress(ValueError, TypeError):  # no file is named, or the call itself reports what is wrong
        match event:
            case "open":
                _note(values[0], _USES.get(values[2] & os.O_ACCMODE, _Use.READ | _Use.WRITE))
            case "os.rename":
                _note(values[1], _Use.WRITE)
            case "import":
                _note(values[1], _Use.READ | _Use.WRITE)  # a compiled module, which may have just been built
            case "ctypes.dlopen":
                _note(values[0], _Use.READ | _Use.WRITE)
            case "subprocess.Popen":
                _note_command(values[1])
            case "os.system":
                _note_command(values)


def _note_command(arguments: Iterable[_File]) -> None:
    """Note the files that a command names. It is taken to read the sources, and to read or write the others."""
    texts = [os.fsdecode(each) for each in arguments]
    words = shlex.split(texts[-1]) if len(texts) == 1 or texts[:2] == ["/bin/sh", "-c"] else texts
    for word in filter(os.path.isfile, words):
        _note(word, _Use.READ if word.endswith((*_SOURCES, ".py")) else _Use.READ | _Use.WRITE)
