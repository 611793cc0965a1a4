"""Artifacts as files, for backends that run them as programs."""

import shutil
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

from truetune.core.backend import Artifact

_KEPT = 64


class Unpacked:
    """A temporary folder for each of the most recently used artifacts. `unpack(code, folder)` fills one."""

    def __init__(self, unpack: Callable[[bytes, Path], None]) -> None:
        self._unpack = unpack
        self._root = tempfile.TemporaryDirectory(prefix="truetune-")
        self._folders: OrderedDict[str, Path] = OrderedDict()

    def folder(self, artifact: Artifact) -> Path:
        if artifact.digest not in self._folders:
            folder = Path(tempfile.mkdtemp(dir=self._root.name))
            self._unpack(artifact.code, folder)
            self._folders[artifact.digest] = folder
            if len(self._folders) > _KEPT:
                shutil.rmtree(self._folders.popitem(last=False)[1], ignore_errors=True)
        self._folders.move_to_end(artifact.digest)
        return self._folders[artifact.digest]
