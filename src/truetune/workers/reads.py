"""Noting which of the user's files this process and its workers read, so that an edit of any is noticed.

Each process appends to one journal as it reads, so a crash loses nothing. The notes come from Python's audit events,
which show the files that Python opens, imports or passes to a program, but not those that compiled code opens. The
paths that the user's own code looks for count too, and so do the folders that it lists.
"""

import functools
import json
import os
import re
import shlex
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import IntFlag
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, NamedTuple

from truetune.core.paths import cache_folder
from truetune.core.users_code import is_users

Stamp = list[Any] | None  # changes whenever a file does. None if the file does not exist
Stamps = dict[str, Stamp]  # by path. A path that ends in a slash stands for a folder's names, which are its stamp
_File = str | bytes | os.PathLike[str]

_EVENTS = frozenset({"open", "import", "ctypes.dlopen", "subprocess.Popen", "os.system"}).union(
    ["os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.listdir", "os.scandir"]
)
_PATH_MODULES = frozenset({"os", "genericpath", "posixpath", "pathlib", "glob"})  # they look for their caller
_SOURCES, _HEADERS = (".c", ".cc", ".cpp", ".cu"), (".h", ".hpp", ".cuh")  # a source may include any header beside it
_COMPILED = ".so", ".cubin", ".ptx", ".fatbin"
_HASH = re.compile(r"[A-Za-z0-9]{32}")  # in a path, it marks a cache whose files are named for what they hold
_OUTDATED = [-1]  # equals no file's stamp
_TICK_NS = 10**7  # by which a file's time may lag the clock

journal: str | None = None
_is_ignored = ContextVar("is_ignored", default=False)
_lasting = 0  # how many `lasting` blocks are open. Unlike a context variable, this covers the user's threads too
_first_command_ns: int | None = None  # when this process first started a program


class _Use(IntFlag):
    READ = 1
    WRITE = 2
    LOAD = 4  # of compiled code, which a side may build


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
    loaded: frozenset[str] = frozenset()  # the compiled code in `read`


def stamp_of(path: str) -> Stamp:
    try:
        if path.endswith("/"):
            with ignored():
                return sorted(filter(_is_listed, os.listdir(path)))
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns] if stat.S_ISREG(found.st_mode) else [0]


def _is_listed(name: str) -> bool:
    """Editors and Python keep files of their own beside the user's."""
    return not (name.startswith(".") or name.endswith("~") or name == "__pycache__")


def updated(stamps: Stamps, written: Stamps) -> Stamps:
    """Return `stamps` with the files that the sides wrote as they are now, so that those do not count as edited."""
    stamps = {path: written.get(path, stamp) for path, stamp in stamps.items()}
    for path, stamp in written.items():
        parent, name = os.path.split(path)
        if (names := stamps.get(folder := os.path.join(parent, ""))) is not None and _is_listed(name):
            stamps[folder] = sorted({*names, name} if stamp else set(names) - {name})
    return stamps


def changed(stamps: Stamps) -> list[str]:
    """Return the files that no longer have these stamps."""
    return [path for path, stamp in stamps.items() if stamp_of(path) != stamp]


def start(path: str) -> None:
    """Write to this journal from now on, as will the workers that this process starts."""
    global journal
    journal = path
    _add_audit_hook()
    _wrap_look_ups()


@functools.cache
def _add_audit_hook() -> None:
    sys.addaudithook(_on_audit_event)


@functools.cache
def _wrap_look_ups() -> None:
    """Note the paths given to the functions behind `os.path.exists` and its like, which raise no audit event."""

    def noting(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def look_up(path: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(path, str | bytes | os.PathLike) and kwargs.get("dir_fd") is None and _is_asked_by_the_user():
                _note(path, _Use.READ)
            return original(path, *args, **kwargs)

        for supported in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids:
            if original in supported:
                supported.add(look_up)
        look_up.__module__ = "os"  # where pickle finds it
        return look_up

    for name in "stat", "lstat", "access":
        setattr(os, name, noting(getattr(os, name)))


def _is_asked_by_the_user() -> bool:
    """Return whether the user's own code is looking at a path. Imports and libraries look at many that mean nothing."""
    frame: Any = sys._getframe(1).f_back
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _PATH_MODULES:
        frame = frame.f_back
    return bool(frame) and is_users(frame.f_code.co_filename)


@contextmanager
def journaled(path: Path) -> Iterator[None]:
    """Keep a journal at `path` inside the block, unless there already is one."""
    global journal
    before = journal
    journal = before or str(path)
    _add_audit_hook()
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
    read = updated({each.path: each.stamp for each in reversed(entries)}, written)
    read |= {each.path: _OUTDATED for each in entries if each.stamp == _OUTDATED}
    loaded = frozenset(each.path for each in entries if each.use & _Use.LOAD)
    return Used(read, {each.path: read[each.path] for each in entries if each.is_lasting}, written, loaded)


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


def _note(file: _File, use: _Use, is_outdated: bool = False, is_listed: bool = False) -> None:
    if not journal or _is_ignored.get():
        return
    with ignored(), suppress(OSError, ValueError):
        path = Path(os.path.abspath(os.fsdecode(file)))
        if path.parent.name == "__pycache__" or (sys.pycache_prefix and path.is_relative_to(sys.pycache_prefix)):
            if use & _Use.WRITE:
                return
            path = Path(source_from_cache(str(path)))
        ours = f"{os.environ.get('TMPDIR', journal)}/", f"{cache_folder()}/"  # a worker's TMPDIR is its own
        if f"{path}/".startswith(("/proc/", "/sys/", "/dev/", *ours)) or not is_users(str(path)):
            return
        name = os.path.join(path, "") if is_listed else str(path)
        stamp = stamp_of(name)
        if use & _Use.LOAD and stamp and _first_command_ns and stamp[-1] >= _first_command_ns - _TICK_NS:
            use |= _Use.WRITE  # one of this process's commands may have built it
        entries = [_Entry(name, _OUTDATED if is_outdated else stamp, use, _lasting > 0)]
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
                _note(values[0], _Use.WRITE)
                _note(values[1], _Use.WRITE)
            case "os.remove" | "os.mkdir" | "os.rmdir" if values[-1] == -1:  # the path starts from no descriptor
                _note(values[0], _Use.WRITE)
            case "os.listdir" | "os.scandir" if _is_asked_by_the_user():
                _note(values[0] or ".", _Use.READ, is_listed=True)
            case "import":
                _note(values[1], _Use.READ | _Use.LOAD)  # only a compiled module comes with its file
            case "ctypes.dlopen":
                _note(values[0], _Use.READ | _Use.LOAD)
            case "subprocess.Popen":
                _note_command(values[1])
            case "os.system":
                _note_command(values)


def _note_command(arguments: Iterable[_File]) -> None:
    """Note the files that a command names. It runs the first, reads the sources, and may read or write the others."""
    global _first_command_ns
    _first_command_ns = _first_command_ns or time.time_ns()
    texts = [os.fsdecode(each) for each in arguments]
    words = shlex.split(texts[-1]) if len(texts) == 1 or texts[:2] == ["/bin/sh", "-c"] else texts
    for word in filter(os.path.isfile, words):
        if word.endswith((*_SOURCES, ".py")):
            _note(word, _Use.READ)
        else:
            _note(word, _Use.READ | (_Use.LOAD if word == words[0] else _Use.WRITE))
