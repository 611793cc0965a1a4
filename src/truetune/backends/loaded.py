"""Code that a bench has loaded, kept for a while since finalists come back."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from truetune.core.backend import Artifact

T = TypeVar("T")
_KEPT = 256


class Loaded(Generic[T]):
    def __init__(self, load: Callable[[Artifact], T], unload: Callable[[T], object]) -> None:
        self._load, self._unload = load, unload
        self._held: OrderedDict[str, T] = OrderedDict()

    def get(self, artifacts: Sequence[Artifact]) -> list[T]:
        """Return each artifact loaded. They stay so at least until the next call."""
        for artifact in artifacts:
            if artifact.digest not in self._held:
                self._held[artifact.digest] = self._load(artifact)
            self._held.move_to_end(artifact.digest)
        while len(self._held) > max(_KEPT, len(artifacts)):
            self._unload(self._held.popitem(last=False)[1])
        return [self._held[artifact.digest] for artifact in artifacts]
