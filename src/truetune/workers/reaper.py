"""A temporary folder that is removed even if this process is killed."""

import os
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

_REMOVER = 'read -r _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }'  # `read` ends when its pipe closes


@contextmanager
def scratch_folder() -> Iterator[str]:
    folder, quiet = os.path.join(tempfile.gettempdir(), f"truetune-{uuid.uuid4().hex}"), subprocess.DEVNULL
    command = ["/bin/sh", "-c", _REMOVER, folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as remover:
        try:
            os.mkdir(folder, 0o700)
            yield folder
        finally:
            remover.communicate(b"\n")
