"""Progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from truetune.core.result import Progress
from truetune.core.units import counted

_LINE_EVERY_S = 2.0


def describe(progress: Progress) -> str:
    parts = [f"{progress.done}/{progress.total}" if progress.total else f"{progress.done} tried"]
    if progress.score:
        parts.append(f"best {progress.score:.2f}x")
    if gains := progress.workloads.values():
        parts.append(f"{counted(len(gains), 'workload')} at {min(gains):.2f}x to {max(gains):.2f}x")
    if progress.failed:
        parts.append(f"{progress.failed} failed")
    if progress.remaining_s:
        parts.append(f"{progress.remaining_s:.0f} s left")
    if progress.status:
        parts.append(progress.status)
    if len(progress.devices) > 1:
        parts.append("devices " + " ".join(f"{label}={count}" for label, count in progress.devices.items()))
    return ", ".join(parts)


@contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    if sys.stderr.isatty():
        with _bar() as update:
            yield update
    else:
        yield _Lines()


class _Lines:
    def __init__(self) -> None:
        self._next_s = 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.elapsed_s >= self._next_s:
            self._next_s = progress.elapsed_s + max(_LINE_EVERY_S, progress.elapsed_s / 20)
            print(f"{progress.job}: {describe(progress)}", file=sys.stderr, flush=True)


@contextmanager
def _bar() -> Iterator[Callable[[Progress], None]]:
    from rich import progress as rich
    from rich.console import Console

    def text(field: str) -> rich.TextColumn:
        return rich.TextColumn(f"{{task.fields[{field}]}}", markup=False)

    columns = text("job"), rich.BarColumn(bar_width=20), text("state")
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=None, job="preparing", state="")

        def update(now: Progress) -> None:
            bar.update(task, completed=now.done, total=now.total, job=now.job, state=describe(now), refresh=True)

        yield update
