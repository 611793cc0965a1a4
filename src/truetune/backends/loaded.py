"""Code that has been loaded, kept for a while since finalists come back."""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from truetune.core.backend import Artifact

T = TypeVar("T")
_KEPT = 256


class LoadedCode(Generic[T]):
    """The artifacts that were used most recently. What `load` returns must unload itself when it is dropped."""

    def __init__(self, load: Callable[..., T]) -> None:
        self._load = load
        self._held: OrderedDict[str, T] = OrderedDict()
        self._retired: deque[T] = deque(maxlen=_KEPT)

    def get(self, artifact: Artifact, *more: Any) -> T:
        """Return the loaded artifact. If it must be loaded, `more` are further arguments for `load`."""
        if artifact.digest not in self._held:
            self._held[artifact.digest] = self._load(artifact, *more)
            if len(self._held) > _KEPT:
                self._held.popitem(last=False)
        self._held.move_to_end(artifact.digest)
        return self._held[artifact.digest]

    def retire(self) -> None:
        """Load everything anew when it is next wanted. The old copies stay, so that the new ones land elsewhere."""
        self._retired.extend(self._held.values())
        self._held.clear()
