"""A worker that stands in for the calling process, and runs jobs with workers of its own.

A job's file runs in the process that tunes, where it may print, crash, hang or change anything. A program that must
outlive many jobs therefore runs them here. The server is shared, so this process and its workers all start warm.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from truetune.workers import reads
from truetune.workers.process import ProcessWorker
from truetune.workers.reaper import scratch_folder
from truetune.workers.server import WorkerOptions

T = TypeVar("T")
Waiting = Callable[[str], None]  # is called often with the latest progress message, and may raise to stop waiting

_POLL_S = 0.05


class TunerState:
    """The state inside a `TunerProcess`, which each request is given. A request may keep any value in `kept`."""

    def __init__(self, folder: Path, notes_reads: bool) -> None:
        self._folder, self._notes_reads = folder, notes_reads
        self.kept: Any = None

    def warm(self) -> None:
        if self._notes_reads:
            reads.start(str(self._folder / "reads"))

    def tell(self, news: str) -> None:
        """Publish a progress message, which the caller's `Waiting` function then gets."""
        draft = self._folder / "draft"
        draft.write_text(news)
        os.replace(draft, self._folder / "news")


class TunerProcess:
    def __init__(self, imports: Sequence[str], notes_reads: bool = False) -> None:
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(scratch_folder()))
            launch = WorkerOptions([__name__, *imports], has_workers=True)
            self.has_frameworks = launch.has_frameworks
            self._worker = ProcessWorker(TunerState(self._folder, notes_reads), launch=launch)
            stack.enter_context(closing(self._worker))
            self.close = stack.pop_all().close

    def start(self, function: Callable[..., object], *arguments: Any) -> None:
        """Have `function(inside, *arguments)` run before later requests. Its result or error is dropped."""
        self._worker.submit(function, *arguments)

    def call(self, waiting: Waiting, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(inside, *arguments)`. If the process dies, that raises a `CandidateError`."""
        request = self._worker.submit(function, *arguments)
        while not wait([request], _POLL_S).done:
            news = ""
            with suppress(FileNotFoundError):
                news = (self._folder / "news").read_text()
            waiting(news)
        return request.result()

    def files_used(self) -> reads.Used:
        """Return the files that the process and its workers have used since the last call."""
        return reads.collect(self._folder / "reads")
