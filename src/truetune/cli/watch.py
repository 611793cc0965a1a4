"""`truetune compare --watch`."""

import os
import re
import sys
import time
from collections.abc import Container, Sequence
from contextlib import closing
from functools import partial
from typing import NoReturn

from typer import Exit

from truetune.cli.errors import INTERRUPTED
from truetune.cli.verdicts import Printer
from truetune.core.units import counted
from truetune.integrations.compare.forms import files_of
from truetune.integrations.compare.judge import Answer, Judge, Question
from truetune.integrations.compare.task import named
from truetune.integrations.compare.versions import Versions
from truetune.workers import reads

_POLL_S = 0.02  # polling a few files is cheap, and also works on a network's disks
_REMOVED_S = 1.0  # an editor may remove a file before it writes the new one
_CACHED = re.compile("[A-Za-z2-7]{51}")  # a hash in a path of the caches of Triton and Inductor, which nobody edits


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
        self._old_side: str | None = None  # as in the latest `Answer` that had one
        self._old_files: reads.Stamps = {}  # that went into that old side, without the candidate's own

    @property
    def is_due(self) -> bool:
        return self.is_unjudged or bool(reads.changed(self.files))

    def begin(self) -> reads.Stamps:
        """Return the files as they are now, once none is still being written."""
        paths, deadline = [*self._named, *self.files], time.monotonic() + _REMOVED_S
        self.is_unjudged = True
        while True:
            stamps = {path: reads.stamp_of(path) for path in paths}
            time.sleep(_POLL_S)
            are_there = all(stamps[path] for path in paths if path in self._named or self.files[path])
            if not reads.changed(stamps) and (are_there or time.monotonic() > deadline):
                return stamps

    def overlook(self, written: reads.Stamps, edited: Container[str]) -> None:
        """Count it as no edit that a verdict has written some files, except those `edited` before it began."""
        written = {path: stamp for path, stamp in written.items() if path not in edited}
        self.files, self._old_files = reads.updated(self.files, written), reads.updated(self._old_files, written)

    def end(self, before: reads.Stamps, answer: Answer) -> bool:
        """Take the files of a verdict. Return whether the old side has changed, so that speedups no longer compare.

        A candidate that failed may have stopped before it read all its files, so the earlier ones still count.
        """
        kept = {path: before[path] for path in self._named} if answer.judged.speedup else before
        self.files = reads.updated(kept | answer.files.read, answer.files.written)
        self.is_unjudged = False
        if answer.old_side is None:
            return False
        old_side, old_files = self._old_side, self._old_files
        self._old_side = answer.old_side
        self._old_files = {path: stamp for path, stamp in answer.files.lasting.items() if path != self._own}
        if old_side not in (None, self._old_side):
            return True
        return any(old_files.get(path, stamp) != stamp for path, stamp in self._old_files.items())


def watch_files(question: Question, news: Sequence[str], printer: Printer) -> NoReturn:
    """Judge each candidate now, and again whenever a file that went into its verdict is saved."""
    candidates = [_Watched(question, new) for new in news]
    try:
        with closing(Judge()) as judge:
            _judge_those_due(judge, question, candidates, printer)
            files = {path for each in candidates for path in each.files if os.path.isfile(path)}
            count = sum(not _CACHED.search(path) for path in files)
            print(f"Watching {counted(count, 'file')}. Ctrl-C stops.", file=sys.stderr, flush=True)
            while True:
                time.sleep(_POLL_S)
                _judge_those_due(judge, question, candidates, printer)
    except KeyboardInterrupt:
        raise Exit(INTERRUPTED) from None


def _judge_those_due(judge: Judge, question: Question, candidates: Sequence[_Watched], printer: Printer) -> None:
    while due := next((each for each in candidates if each.is_due), None):
        started, before = time.monotonic(), due.begin()
        edited = {each: reads.changed(each.files) for each in candidates}
        # A side may add to a folder that it lists, so a change there waits for the verdict to end.
        sources = {path: stamp for path, stamp in before.items() if not (path in judge.generated or path.endswith("/"))}
        try:
            answer = judge.judge(question, due.new, partial(_stop_if_saved, sources))
        except _SavedAgain:
            continue
        for each in candidates:
            each.overlook(answer.files.written, edited[each])
        if is_old_changed := due.end(before, answer):
            due.versions.forget_speedups()
        version = due.versions.add(answer.judged)
        label = f"{due.new} v{version.number}" if len(candidates) > 1 else f"v{version.number}"
        remarks = version.remarks
        if is_old_changed:
            remarks.append("the old side has changed")
        remarks.append(f"took {time.monotonic() - started:.1f} s")
        printer.line(label, answer.judged, f"  [{'; '.join(remarks)}]", version.to_dict())
        judge.get_ready()


def _stop_if_saved(stamps: reads.Stamps, news: str) -> None:
    if reads.changed(stamps):
        raise _SavedAgain
