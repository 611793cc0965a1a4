"""Values packed for another machine. The workers under Ray's processes import this, so it must not import Ray."""

import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from truetune.workers.pickling import by_value, pack, sent_whole


@dataclass(frozen=True)
class _Sealed:
    data: bytes

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return pickle.loads, (self.data,)


def sealed(packed: bytes) -> Any:
    """Wrap a pickle so that the wrapper unpickles as its value. A process can then forward it without loading it."""
    return _Sealed(packed)


def call_packed(state: Any, call: bytes) -> Any:
    """Run a packed function with its arguments on a worker's state."""
    function, arguments = pickle.loads(call)
    return function(state, *arguments)


class Packer:
    """Packs the code of the modules beside the job file too, since other machines do not have them."""

    def __init__(self) -> None:
        script = getattr(sys.modules["__main__"], "__file__", None) or "__main__"
        folders = {Path.cwd(), Path(script).absolute().parent}  # a job file is run in its own folder
        self._modules = [module for folder in folders for module in _modules_in(folder)]

    def __call__(self, value: Any) -> bytes:
        with by_value(), sent_whole(self._modules):
            return pack(value)


def _modules_in(folder: Path) -> Iterator[ModuleType]:
    for name, module in list(sys.modules.items()):
        if "." not in name and name != "truetune" and isinstance(module, ModuleType):
            file, folders = vars(module).get("__file__"), vars(module).get("__path__", ())
            if file == str(folder / f"{name}.py") or str(folder / name) in folders:
                yield module
