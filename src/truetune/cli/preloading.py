"""Starting the workers' server early, so that it imports while this process does. A wrong guess costs only time."""

import re
from pathlib import Path

from truetune.core.imports import FRAMEWORKS
from truetune.workers.guessing import frameworks_of, source_of
from truetune.workers.warm import start_server


def start_server_for_job(path: Path) -> None:
    start_server(imports_for_job(path))


def imports_for_job(path: Path) -> list[str]:
    if path.is_dir() or b"CapturedKernel(" in source_of(path):
        return ["truetune.engine.session.remote", *FRAMEWORKS]
    takes_tensors = re.search(rb"(Function|TritonKernel)\(", source_of(path))
    return ["truetune.engine.session.remote", *(frameworks_of([path]) if takes_tensors else [])]
