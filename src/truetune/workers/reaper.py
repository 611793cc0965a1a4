"""Cleaning up after this process, even if it is killed."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

# The script reads a group's id, and then waits for a second line. If this process dies, that `read` fails, and the
# script kills the group. Either way it then removes the folder, which is $0.
# The parentheses make a subshell, because Ray kills the direct children of a process that it ends.
# The second `rm` is for files that a dying program wrote during the first.
_SCRIPT = """(
read -r group; read -r _ || [ -z "$group" ] || kill -9 -"$group"
[ ! -e "$0" ] || rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }
); :"""


class Reaper:
    """A temporary folder, and a shell that removes it and kills a process group when this process dies.

    It takes a separate process: a thread of the worker could be stuck behind a running kernel, and a parent-death
    signal would miss the worker's children.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.gettempdir(), f"truetune-{secrets.token_urlsafe(9)}")
        self._shell = subprocess.Popen(  # before the folder is made, so that a kill at any moment leaves nothing
            ["/bin/sh", "-c", _SCRIPT, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            self.folder.mkdir(0o700)
        except OSError:
            self._shell.communicate(b"\n\n")
            raise

    def watch(self, group: int) -> None:
        """Name the process group to kill."""
        assert self._shell.stdin
        with suppress(BrokenPipeError):  # someone has killed the shell
            os.write(self._shell.stdin.fileno(), b"%d\n" % group)

    def close(self) -> None:
        """Remove the folder, and leave the group alone."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self._shell.communicate(b"\n\n")  # only now, so that it finishes the removal if this process is killed


@contextmanager
def scratch_folder() -> Iterator[str]:
    """Give a temporary folder that is removed after the block, or when this process dies."""
    with closing(Reaper()) as reaper:
        yield str(reaper.folder)
