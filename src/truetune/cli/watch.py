"""`truetune compare --watch`."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NoReturn

from typer import Exit

from truetune.cli.errors import INTERRUPTED
from truetune.cli.verdicts import Printer
from truetune.core.units import counted
from truetune.integrations.compare.forms import files_of
from truetune.integrations.compare.judge import Answer, Judge, Question, updated
from truetune.integrations.compare.task import named
from truetune.integrations.compare.versions import Versions
from truetune.workers import reads

_POLL_S = 0.02  # a few files are cheap to ask, and that also works on a network's disks
_REMOVED_S = 1.0  # an editor may remove a file before it writes the new one


class _SavedAgain(Exception):
    pass


class _Watched:
    """A candidate, and the files that its latest verdict rests on."""

    def __init__(self, question: Question, new: str) -> None:
        self.new, self.versions = new, Versions()
        self._own = str(named(new)[0])
        self._named = [str(each) for each in files_of(question.setup, [new])]
        self.files: reads.Stamps = {}
        self.is_unjudged = True
        self._old_side: tuple[str, reads.Stamps] | None = None

    @property
    def is_due(self) -> bool:
        return self.is_unjudged or bool(reads.changed(self.files))

    def begin(self) -> reads.Stamps:
        """Return the files as they are now, once none is still being written."""
        paths, gives_up = [*self._named, *self.files], time.monotonic() + _REMOVED_S
        self.is_unjudged = True
        while True:
            stamps = {path: reads.stamp_of(path) for path in paths}
            time.sleep(_POLL_S)
            are_there = all(stamps[path] for path in paths if path in self._named or self.files[path])
            if not reads.changed(stamps) and (are_there or time.monotonic() > gives_up):
                return stamps

    def end(self, before: reads.Stamps, answer: Answer) -> bool:
        """Return whether the old side has changed, so that earlier speedups no longer compare.

        A candidate that failed may have stopped before it read all its files, so the earlier ones still count.
        """
        kept = {path: before[path] for path in self._named} if answer.judged.speedup else before
        self.files, self.is_unjudged = kept | answer.files.read, False
        if answer.old_side is None:
            return False
        lasting = {path: stamp for path, stamp in answer.files.lasting.items() if path != self._own}
        earlier, self._old_side = self._old_side, (answer.old_side, lasting)
        if earlier is None:
            return False
        files_then = updated(earlier[1], answer.files.written)
        return earlier[0] != answer.old_side or any(files_then.get(path, now) != now for path, now in lasting.items())


def watch_files(question: Question, news: Sequence[str], printer: Printer) -> NoReturn:
    """Judge each candidate now, and again whenever a file that went into its verdict is saved."""
    candidates = [_Watched(question, new) for new in news]
    try:
        with closing(Judge()) as judge:
            _judge_those_due(judge, question, candidates, printer)
            files = {path for each in candidates for path in each.files if os.path.isfile(path)}
            print(f"Watching {counted(len(files), 'file')}. Ctrl-C stops.", file=sys.stderr, flush=True)
            while True:
                time.sleep(_POLL_S)
                _judge_those_due(judge, question, candidates, printer)
    except KeyboardInterrupt:
        raise Exit(INTERRUPTED) from None


def _judge_those_due(judge: Judge, question: Question, candidates: Sequence[_Watched], printer: Printer) -> None:
    while due := next((each for each in candidates if each.is_due), None):
        started, before = time.monotonic(), due.begin()
        sources = {path: stamp for path, stamp in before.items() if path not in judge.generated}
        try:
            answer = judge.judge(question, due.new, partial(_stop_if_saved, sources))
        except _SavedAgain:
            continue
        if is_old_changed := due.end(before, answer):
            due.versions.forget_speedups()
        for each in candidates:
            each.files = updated(each.files, answer.files.written)
        version = due.versions.add(answer.judged)
        label = f"{due.new} v{version.number}" if len(candidates) > 1 else f"v{version.number}"
        remarks = [*version.remarks, *(["the old side has changed"] if is_old_changed else [])]
        remarks.append(f"took {time.monotonic() - started:.1f} s")
        printer.line(label, answer.judged, f"  [{'; '.join(remarks)}]", version.to_dict())
        judge.get_ready()


def _stop_if_saved(stamps: reads.Stamps, news: str) -> None:
    if reads.changed(stamps):
        raise _SavedAgain
