"""Noticing which attributes of modules and classes a user's code has replaced, by comparing them with copies.

Libraries also change their own attributes, as when they start on first use. Undoing those would break them.
"""

import linecache
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from truetune.core.users_code import is_users, users_file, users_modules

ABSENT = object()

_STANDARD = {"builtins", "copy", "functools", "itertools", "math", "operator", "random", "time"}  # stdlib to watch
# These modules keep their settings outside their `__dict__`.
_CONFIGS = {"torch._dynamo.config", "torch._functorch.config", "torch._inductor.config"}
_OFTEN_PATCHED = {  # modules, each with some of its classes
    **dict.fromkeys(("builtins", "math", "time", "numpy", "numpy.fft", "numpy.linalg", "cupy", "jax.numpy"), ()),
    **dict.fromkeys(("torch.nn.functional", "torch.linalg", "torch._C._nn"), ()),
    "torch": ("Tensor",),
    "torch.nn": ("Module", "Linear", "Conv2d", "LayerNorm"),
}
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_USERS = "the user"


class Patch(NamedTuple):
    owner: Any
    name: str
    before: Any
    after: Any


class _Snapshot:
    """A module or a class, with a copy of its attributes as they were last seen."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.is_config = type(owner) is not ModuleType and getattr(owner, "__name__", "") in _CONFIGS
        self._keep(self._attributes())

    def _keep(self, attributes: Mapping[str, Any]) -> None:
        self._seen = dict(attributes)
        self._values = list(self._seen.values())  # lists compare three times as fast as dictionaries

    def note(self, name: str, value: Any) -> None:
        """Take one attribute as seen."""
        if value is ABSENT:
            self._seen.pop(name, None)
        else:
            self._seen[name] = value
        self._values = list(self._seen.values())

    def _attributes(self) -> Mapping[str, Any]:
        attributes: Mapping[str, Any] = self.owner.get_config_copy() if self.is_config else vars(self.owner)
        return attributes

    def changes(self) -> list[Patch]:
        """Return what differs from the last look."""
        attributes = self._attributes()
        try:
            if list(attributes.values()) == self._values:
                return []
        except Exception:  # a value has changed, and is an array or the like
            pass
        before = self._seen
        self._keep(attributes)
        pairs = ((name, before.get(name, ABSENT), self._seen.get(name, ABSENT)) for name in before.keys() | self._seen)
        return [
            Patch(self.owner, name, old, new)
            for name, old, new in pairs
            if (old != new if self.is_config else old is not new)
        ]


class PatchWatcher:
    """Finds changed attributes. A full look takes milliseconds, so a quick one covers only the likely owners.

    Those are the ones that are often patched, and the ones that have been patched before.
    """

    def __init__(self) -> None:
        self._all: dict[int, _Snapshot] = {}  # by the owner's id
        self._quick: dict[int, _Snapshot] = {}

    def watch(self, names: Iterable[str]) -> None:
        """Start to watch these modules, and the classes in them."""
        for name in names:
            module = sys.modules.get(name)
            if not _is_public(name) or id(module) in self._all or not issubclass(type(module), ModuleType):
                continue
            variables = dict(vars(module))
            classes = [each for each in variables.values() if issubclass(type(each), type)]
            for owner in (module, *(each for each in classes if not each.__flags__ & _IMMUTABLE)):
                if id(owner) not in self._all:
                    self._all[id(owner)] = _Snapshot(owner)
            if name in _OFTEN_PATCHED:
                owners = module, *(variables.get(each) for each in _OFTEN_PATCHED[name])
                self._quick |= {id(each): self._all[id(each)] for each in owners if id(each) in self._all}

    def changes(self, everywhere: bool) -> list[Patch]:
        """Return what anyone has changed since the last look."""
        return [patch for each in list((self._all if everywhere else self._quick).values()) for patch in each.changes()]

    def put(self, owner: Any, name: str, value: Any) -> None:
        """Set or delete an attribute, which the next look does not report."""
        watched = self._all[id(owner)]
        if value is ABSENT:
            with suppress(AttributeError):
                delattr(owner, name)
        else:
            setattr(owner, name, value)
        watched.note(name, value)
        if not watched.is_config:
            self._quick[id(owner)] = watched


def made_by_the_user(changes: list[Patch], files: Iterable[str]) -> list[Patch]:
    """Return the changes that the user's code made. `files` hold such code, besides the user's imported modules."""
    changes = [each for each in changes if "truetune" not in (_author(each.before), _author(each.after))]
    if not changes:
        return []
    files = {*files, *(users_file(module) or "" for module in users_modules().values())}
    assigned = {name for file in files if file.endswith(".py") for name in _assigned_in(file)}
    return [each for each in changes if each.name.rpartition(".")[2] in assigned or _is_foreign(each)]


@cache
def _is_public(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("truetune", "__main__"):
        return module in _STANDARD
    return "._" not in module or module in _CONFIGS or module in _OFTEN_PATCHED


def _assigned_in(file: str) -> list[str]:
    """Return the attributes that a source file assigns to, other than those of `self`."""
    pattern = r"""(?<!\bself)\.(\w+)\s*[-+*|]?=(?!=)|(?:setattr|patch\.object)\([^,]+,\s*["'](\w+)"""
    return [first or second for first, second in re.findall(pattern, "".join(linecache.getlines(file)))]


def _is_foreign(patch: Patch) -> bool:
    """Return whether a library now holds the user's code, or another library's in place of its own."""
    owner, author = _author(patch.owner), _author(patch.after)
    if owner == _USERS or not (callable(patch.after) or isinstance(patch.after, property | classmethod)):
        return False
    if author == _USERS:
        return callable(patch.before) or not patch.name.startswith("_")
    return callable(patch.before) and author not in (owner, _author(patch.before))


def _author(value: Any) -> str:
    """Return the package that a function, class, module or other object comes from."""
    kind = type(value)
    if kind in (classmethod, staticmethod, property, partial):
        return _author(next(getattr(value, name) for name in ("__func__", "fget", "func") if hasattr(value, name)))
    if kind is FunctionType:
        file, module = value.__code__.co_filename, value.__globals__.get("__name__")
    elif issubclass(kind, ModuleType):
        file, module = vars(value).get("__file__"), vars(value).get("__name__")
    else:
        module = (value if issubclass(kind, type) or kind is type(len) else kind).__module__
        file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return _USERS if is_users(file) and not str(file).startswith("<string>") else str(module).partition(".")[0]
