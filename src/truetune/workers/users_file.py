"""A Python file that defines jobs or functions. Each worker that needs one of those runs the file itself.

So whatever its top-level code does to other modules is in force in the worker, and its functions need not be picklable.

All processes must see the same values, though the top-level code may give other values each time. So its random
generators get the same seed in every process. If a worker's functions still reach other values than they did in the
first run, the worker uses copies of the first run's functions.
"""

import pickle
import random
import secrets
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from truetune.core.calls import explain
from truetune.core.errors import InputError
from truetune.core.imports import when_imported
from truetune.core.patching import replaced
from truetune.keys.reach import Reach
from truetune.workers import reads
from truetune.workers.code_pickling import dumps_with_code
from truetune.workers.pickling import by_value, open_files
from truetune.workers.sent_sources import SentSources, compiled

_MOST_ITEMS = 1024  # of one list or dictionary, among which functions are sought
_torch_seed: list[int] = []  # the latest seed, if a file ran before torch was imported


class _FirstRun(NamedTuple):
    """What the file's members were in the process that ran it first."""

    fingerprint: str
    copies: bytes  # empty if they cannot be pickled
    obstacle: str = ""  # why not


class UsersFile:
    """A user's file. Making this object reads the file, but does not run it. Call `close` once its jobs are over.

    The file's members are its classes, and the functions that are held in the variables named in `exported`.
    """

    def __init__(
        self,
        path: Path,
        name: str,
        exported: Collection[str],
        after: "UsersFile | None" = None,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
        package: str = "",
    ) -> None:
        """`name` is that of its module. Every process runs the file `after` first, and this one inside `around`."""
        self._around, self._package = around, package
        self.path, self._name, self._exported, self._after = path, name, exported, after
        self._source, self._modules = path.read_bytes(), SentSources(path.parent)
        self._folder, self._argv = Path.cwd(), [str(path), *sys.argv[1:]]
        self.key = secrets.randbits(63)  # names it in every process
        # Files that run one after another share a seed, since one of them may run another again.
        self._seed: int = after._seed if after else self.key % 2**32
        self._first_run: _FirstRun | None = None
        self._module: ModuleType | None = None
        self._members: list[Any] = []
        self._indices: dict[int, int] = {}  # of the members, by their ids
        self._is_received = False
        open_files[self.key] = self

    def close(self) -> None:
        open_files.pop(self.key, None)
        with suppress(ValueError):
            sys.meta_path.remove(self._modules)
        if self._module:
            _forget(self._module)

    def read_modules_again(self) -> None:
        """Have later workers get the modules beside the file as they are now."""
        self._modules.read_again()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_received:  # it goes back to its sender
            return open_file, (self.key,)
        if self._module and not self._first_run:
            self._first_run = self._recorded()
        return _received, (vars(self) | {"_module": None, "_members": [], "_indices": {}, "_is_received": True},)

    def variables(self) -> dict[str, Any]:
        """Return the file's globals, having run it if this process has not. Raises what the file raises."""
        if not self._module:
            if self._after:
                self._after.variables()
            if self._modules not in sys.meta_path:
                sys.meta_path.insert(0, self._modules)
            with self._around():
                module = self._run()
            members = _members_of(module, self._exported)
            if self._first_run and Reach(members).fingerprint != self._first_run.fingerprint:
                members = self._copies(self._first_run, module)
            self._module, self._members, self._first_run = module, members, None
            self._indices = {id(each): index for index, each in enumerate(members)}
        return vars(self._module)

    def reference_to(self, value: Any) -> tuple[Any, ...] | None:
        """Return how another process finds its own counterpart of a member, or None for any other value."""
        return (UsersFile._member, (self, self._indices[id(value)])) if id(value) in self._indices else None

    def _member(self, index: int) -> Any:
        """Return a member in a worker, having run the file there first."""
        try:
            with chdir(self._folder):  # the first run may have changed the working folder
                self.variables()
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{self.path.name} failed in a worker: {explain(error, depth=3)}. "
                "Each worker runs the file, so its top must be able to run again."
            ) from error
        return self._members[index]

    def _run(self) -> ModuleType:
        if (imported := sys.modules.get(self._name)) and imported.__file__ == str(self.path):
            return imported  # by another of the user's files
        module = sys.modules[self._name] = ModuleType(self._name)
        module.__file__, module.__package__ = str(self.path), self._package
        cloudpickle.register_pickle_by_value(module)  # a builder does not run the file, and cannot import it
        try:
            with replaced(sys, "argv", self._argv), _seeded(self._seed):
                exec(compiled(self._source, str(self.path)), vars(module))
        except BaseException:
            _forget(module)
            raise
        return module

    @reads.lasting()
    def _recorded(self) -> _FirstRun:
        fingerprint = Reach(self._members).fingerprint
        named = {name: each for name, each in self.variables().items() if id(each) in self._indices}
        try:
            with by_value():
                return _FirstRun(fingerprint, dumps_with_code((self._members, named), self._members))
        except pickle.PicklingError as error:
            return _FirstRun(fingerprint, b"", str(error))

    def _copies(self, first_run: _FirstRun, module: ModuleType) -> list[Any]:
        """Return copies of the first run's members.

        Their globals also go into this run's `module`, for any function that this run has put in another module.
        """
        if not first_run.copies:
            raise InputError(
                f"{self.path.name} gives its functions other values each time that it runs, and they cannot be sent "
                f"to a worker: {first_run.obstacle}. Make those values the same in every run."
            )
        copies, named = pickle.loads(first_run.copies)
        for each in copies:
            if isinstance(each, FunctionType) and each.__module__ == self._name:
                vars(module).update(each.__globals__)
        vars(module).update(named)
        return list(copies)


def read_modules_again() -> None:
    """Call `read_modules_again` on every open file."""
    for file in list(open_files.values()):
        if isinstance(file, UsersFile):
            file.read_modules_again()


def open_file(key: int) -> Any:
    return open_files[key]


def _received(state: dict[str, Any]) -> Any:
    """Return this process's one object for a file."""
    if state["key"] not in open_files:
        file = open_files[state["key"]] = object.__new__(UsersFile)
        vars(file).update(state)
    return open_files[state["key"]]


def _forget(module: ModuleType) -> None:
    if sys.modules.get(module.__name__) is module:
        with suppress(ValueError):  # it was imported, and so never registered
            cloudpickle.unregister_pickle_by_value(module)
        del sys.modules[module.__name__]


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, and those that NumPy makes inside the block."""
    import numpy.random

    random.seed(seed)
    numpy.random.seed(seed)
    _seed_torch(seed)
    with replaced(numpy.random.bit_generator, "randbits", random.Random(seed).getrandbits):  # its source of entropy
        yield


def _seed_torch(seed: int) -> None:
    """Seed torch now, or once it is imported. All jobs share one import hook, since a hook cannot be removed."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
        return
    if not _torch_seed:
        when_imported("torch", lambda torch: torch.manual_seed(_torch_seed[0]))
    _torch_seed[:] = [seed]


def _members_of(module: ModuleType, exported: Collection[str]) -> list[Any]:
    classes = (each for each in vars(module).values() if isinstance(each, type))
    members: list[Any] = [each for each in classes if each.__module__ == module.__name__]
    waiting, seen = deque(vars(module).get(name) for name in exported), set(map(id, members))
    while waiting:
        if id(value := waiting.popleft()) in seen:
            continue
        seen.add(id(value))
        if callable(value) and not isinstance(value, type):
            members.append(value)
        else:
            waiting += islice(_held_by(value), _MOST_ITEMS)
    return members


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    is_ours = type(value).__module__.startswith("truetune.")  # such as a job or its kernel
    return getattr(value, "__dict__", {}).values() if is_ours else ()
