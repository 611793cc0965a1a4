"""A folder of its own for what a candidate builds with torch's `load` or `load_inline`.

torch chooses the folder by the extension's name alone. Two candidates that use one name at the same time would get
each other's code, and a build that is killed leaves a lock for which the next one waits for ever.
"""

import fcntl
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from truetune.core.errors import InputError
from truetune.core.paths import cache_folder
from truetune.workers.reaper import scratch_folder


@contextmanager
def own_extensions() -> Iterator[dict[str, str]]:
    """Give the environment variable for a folder that is this candidate's alone during the block.

    The folder is kept afterwards, so that a later candidate can use its builds.
    """
    with ExitStack() as stack:
        try:
            folder = str(_claimed(stack))
        except (OSError, InputError):  # the cache cannot be written, or its disk has no locks
            folder = stack.enter_context(scratch_folder())
        yield {"TORCH_EXTENSIONS_DIR": folder}


def _claimed(stack: ExitStack) -> Path:
    """Lock the first free folder until `stack` closes, and remove the locks that killed builds have left in it."""
    for number in itertools.count():
        folder = cache_folder() / "extensions" / str(number)
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as attempt, suppress(BlockingIOError):
            fcntl.flock(attempt.enter_context((folder / "claim").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.push(attempt.pop_all())
            break
    for lock in folder.glob("*/lock"):
        lock.unlink()
    return folder
