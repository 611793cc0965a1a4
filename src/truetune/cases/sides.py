"""Functions that share a process, each as it would run alone: what one sets, patches or imports holds only for it.

At most one side is in place. Leaving it records what it has changed and undoes that, and entering it does that again.
"""

import builtins
import functools
import os
import secrets
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from truetune.cases import torch_switches
from truetune.cases.generators import same_draws
from truetune.cases.own_modules import Folders, Modules, modules_under, place_of, taken_out
from truetune.cases.patches import Patch, PatchWatcher, made_by_the_user
from truetune.cases.settings import jax_options, set_in_jax
from truetune.core.patching import replaced

# A side sets itself up as it loads and in its first calls, so later entries get only a quick look for changes.
_THOROUGH_ENTRIES = 2


class _Table(NamedTuple):
    """Named values that hold for the whole process."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], None]


def _read_variables() -> dict[bytes, bytes | None]:
    return dict(vars(os.environ)["_data"])  # far quicker than decoding them


def _write_variables(values: dict[bytes, bytes | None]) -> None:
    now = _read_variables()
    for name in now.keys() | values.keys():
        if (value := values.get(name)) is None:
            os.environb.pop(name, None)
        elif value != now.get(name):
            os.environb[name] = value


_TABLES = {  # by the module that has them
    "os": _Table(_read_variables, _write_variables),
    "torch": _Table(torch_switches.read_switches, torch_switches.write_switches),
    "jax": _Table(jax_options, set_in_jax),
}


class Side:
    """What one file or function has changed. Another process that is sent it starts its own record."""

    def __init__(
        self,
        folders: Folders | None = None,
        is_apart: bool = False,
        variables: Mapping[str, str] = {},
        key: int | None = None,
    ) -> None:
        """With `is_apart`, it shares no module in its folders with other sides. It starts with `variables` set."""
        self.folders, self._is_apart, self.variables = folders or Folders(), is_apart, dict(variables)
        self._key = secrets.randbits(63) if key is None else key
        self.files: set[str] = set()  # that hold its code, besides the modules that it imports
        self.values: dict[str, dict[Any, Any]] = {name: {} for name in _TABLES}
        self.patches: dict[tuple[int, str], Patch] = {}  # by the owner's id and the attribute
        self.first_paths: list[str] = []  # what it has before and after the others in `sys.path`
        self.last_paths = list(self.folders.paths)
        self.own_names = set(self.folders.names if is_apart else ())  # top-level modules that no other side shares
        self.modules: Modules = {}  # those of them that it has imported
        self.claimed: set[str] = set()  # those that it imported first, and that other sides must import again
        self.entries, self.is_loading = 0, False
        _sides[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.folders, self._is_apart, self.variables, self._key)

    def branch(self) -> "Side":
        """Return a new side that starts with this one's changes."""
        new = Side(self.folders, self._is_apart, self.variables)
        new.files, new.own_names = set(self.files), set(self.own_names)
        new.values = {name: dict(each) for name, each in self.values.items()}
        new.patches, new.modules = dict(self.patches), self.modules
        new.first_paths, new.last_paths = self.first_paths, self.last_paths
        return new


def _received(folders: Folders, is_apart: bool, variables: Mapping[str, str], key: int) -> Side:
    return _sides.get(key) or Side(folders, is_apart, variables, key)


class _Entry:
    """Puts a side in place until `end`, which records what the side changed and undoes all of that."""

    def __init__(self, side: Side) -> None:
        side.entries += 1
        self.side, self._is_thorough = side, side.entries <= _THOROUGH_ENTRIES or side.is_loading
        self._undo = ExitStack()
        self._unpatched: dict[tuple[int, str], Patch] = {}
        self._plain: dict[str, dict[Any, Any]] = {}  # each table, as it is without the side
        self._seen: dict[str, dict[Any, Any]] = {}  # and at the last look
        self._paths, self._thread, self._depth = list(sys.path), threading.get_ident(), 0
        if self._is_thorough:
            _watcher.watch(list(sys.modules))
            self._import = builtins.__import__
            self._undo.enter_context(replaced(builtins, "__import__", self._importing))
        if side.entries == 1:
            _watcher.changes(everywhere=True)  # discarded, since this side did not make them
        for name in _TABLES.keys() & sys.modules.keys():
            self._put_table(name)
        for key, patch in side.patches.items():
            self._unpatched[key] = patch._replace(before=vars(patch.owner).get(patch.name, patch.before))
            _watcher.put(patch.owner, patch.name, patch.after)
        sys.path[:] = [*side.first_paths, *self._paths, *(each for each in side.last_paths if each not in self._paths)]
        self._hidden_names = side.own_names.union(*(each.claimed for each in list(_sides.values())))
        self._hidden = taken_out(self._hidden_names)
        sys.modules.update(side.modules)
        if side.folders.names:
            sys.meta_path.insert(0, side.folders)
            self._undo.callback(sys.meta_path.remove, side.folders)
        self._known = set(sys.modules) if self._is_thorough else set()

    def end(self) -> None:
        side = self.side
        self._undo.close()
        has_changed = self._record()
        if self._is_thorough:
            has_changed = has_changed or bool(side.patches) or any(side.values.values())
            self._claim_modules(sys.modules.keys() - self._known, has_changed)
        side.own_names |= self._hidden_names & sys.modules.keys()
        side.modules = modules_under(side.own_names)
        taken_out(self._hidden_names)
        sys.modules.update(self._hidden)
        sys.path[:] = self._paths
        for patch in self._unpatched.values():
            _watcher.put(patch.owner, patch.name, patch.before)
        for name, plain in self._plain.items():
            if self._seen[name] != plain:
                _TABLES[name].write(plain)

    def _put_table(self, name: str) -> None:
        table = _TABLES[name]
        self._plain[name] = self._seen[name] = table.read()
        variables = self.side.variables if name == "os" else {}
        if own := {os.fsencode(key): os.fsencode(value) for key, value in variables.items()} | self.side.values[name]:
            table.write(self._plain[name] | own)
            self._seen[name] = table.read()

    def _record(self) -> bool:
        """Add to the side what has changed since the last look, and return whether anything has."""
        side, has_changed = self.side, False
        for name, seen in self._seen.items():
            if (now := _TABLES[name].read()) != seen:
                # A new environment variable is the side's doing, but a framework defines new options by itself.
                names = seen.keys() | now.keys() if name == "os" else seen.keys()
                changed = {each: now.get(each) for each in names if now.get(each) != seen.get(each)}
                if name == "torch":
                    moved = torch_switches.moved_by_torch(changed)
                    self._plain[name] = self._plain[name] | moved
                    changed = {each: value for each, value in changed.items() if each not in moved}
                side.values[name] |= changed
                self._seen[name], has_changed = now, has_changed or bool(changed)
        changes = _watcher.changes(self._is_thorough)
        again = [each for each in changes if (id(each.owner), each.name) in side.patches]
        for patch in (*again, *made_by_the_user(changes, side.files)):
            key = id(patch.owner), patch.name
            side.patches[key] = self._unpatched.setdefault(key, patch)._replace(after=patch.after)
            has_changed = True
        start = next((index for index, each in enumerate(sys.path) if each == self._paths[0]), 0)
        side.first_paths, side.last_paths = sys.path[:start], [e for e in sys.path[start:] if e not in self._paths]
        return has_changed

    def _importing(self, *arguments: Any, **keywords: Any) -> Any:
        """Stands in for `__import__`, since a module must be seen before the next line can patch it."""
        if threading.get_ident() != self._thread or self is not _entry:
            return self._import(*arguments, **keywords)
        count = len(sys.modules)
        self._depth += 1
        try:
            module = self._import(*arguments, **keywords)
        finally:
            self._depth -= 1
        if len(sys.modules) > count:
            new = list(sys.modules)[count:]
            _watcher.watch(new)
            for name in _TABLES.keys() & new - self._plain.keys():
                self._put_table(name)
            if not self._depth and any(map(place_of, new)):
                self._claim_modules(new, self._record())
        return module

    def _claim_modules(self, new: Collection[str], has_changed: bool) -> None:
        """Make other sides import their own copies of some of the user's new modules.

        Those are the modules on a path that this side added, and those whose import changed something. A package from
        outside the side's folders is not claimed for a change, since it may hold compiled code that cannot load twice.
        """
        side = self.side
        self._known.update(new)
        added = {os.path.abspath(each) for each in (*side.first_paths, *side.last_paths)} - set(side.folders.paths)
        for name in new:
            if name not in self._hidden_names and (place := place_of(name)):
                can_repeat = place.suffix == ".py" or name in side.folders.names
                if os.path.abspath(place.parent) in added or (has_changed and can_repeat):
                    side.own_names.add(name)
                    side.claimed.add(name)


_sides: WeakValueDictionary[int, Side] = WeakValueDictionary()
_watcher = PatchWatcher()
_entry: _Entry | None = None
_references: list[tuple[Any, Side]] = []  # only the latest reference, with its side


def watch_ahead() -> None:
    """Take the first look at the imported modules now, which would otherwise hold up the first side."""
    _watcher.watch(list(sys.modules))
    _watcher.changes(everywhere=True)


def enter(side: Side | None) -> None:
    """Put a side in place of the present one. With None, the process is as it was without any."""
    global _entry
    if _entry and _entry.side is not side:
        ending, _entry = _entry, None
        ending.end()
    if side and not _entry:
        _entry = _Entry(side)


def leave() -> None:
    enter(None)


@contextmanager
def entered(side: Side | None) -> Iterator[None]:
    before = _entry.side if _entry else None
    enter(side)
    try:
        yield
    finally:
        enter(before)


@contextmanager
def loading(side: Side) -> Iterator[None]:
    """Enter a side to load its function. That may take several entries, and none counts as a call."""
    with replaced(side, "is_loading", True), entered(side):
        yield
    side.entries = 0


def within(side: Side, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function with the same signature, that runs with the side in place."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with entered(side):
            return function(*arguments, **keywords)

    return call


def side_of(function: Any) -> Side:
    """Return a new side for a function that comes from no file of its own."""
    side = Side()
    if code := getattr(getattr(function, "func", function), "__code__", None):
        side.files.add(code.co_filename)
    return side


@contextmanager
def as_reference(reference: Any = None) -> Iterator[None]:
    """Inside the block, a reference gets the random draws of a call, and a side of its own."""
    if not _references or _references[0][0] is not reference:
        _references[:] = [(reference, side_of(reference))]
    with entered(_references[0][1]), same_draws():
        yield
