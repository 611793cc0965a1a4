"""Printing the verdicts of `compare`, each as soon as those before it are known."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from rich.console import Group

from truetune.cli.errors import warn
from truetune.cli.output import show_plainly, stdout_to_stderr
from truetune.cli.progress import progress_display
from truetune.core.errors import InputError
from truetune.core.result import Progress
from truetune.core.text import printable
from truetune.engine.session.options import Options
from truetune.engine.session.session import open_session
from truetune.integrations.compare.forms import open_task
from truetune.integrations.compare.judged import Judged, judge_each
from truetune.integrations.compare.task import CompareSetup
from truetune.integrations.compare.wording import headline, ranking
from truetune.report.terminal import comparison, explanation

_REDRAW_S = 0.25


class Printer:
    """Prints a verdict as text, as JSON or as traces, with its warnings."""

    def __init__(self, as_json: bool, as_traces: bool, max_slowdown: float | None) -> None:
        self._as_json, self._as_traces, self.max_slowdown = as_json, as_traces, max_slowdown
        self.is_for_people = not (as_json or as_traces)

    def whole(self, judged: Judged) -> None:
        """Print all that is known of the only candidate."""
        if not judged.result:
            raise InputError(judged.error)
        if self.is_for_people:
            show_plainly(comparison(judged.result))
        self._print_the_rest(judged, "", {})

    def line(self, label: str, judged: Judged, remark: str = "", fields: Mapping[str, Any] = {}) -> None:
        """`remark` is added to the text, and `fields` to the JSON."""
        if self.is_for_people:
            print(printable(f"{label}  {headline(judged)}{remark}"), flush=True)
            if judged.result and (parts := explanation(judged.result, {"pick": "new", "baseline": "old"})):
                show_plainly(Group(*parts, ""))
        elif self._as_traces and judged.error:
            warn(f"{judged.new}: {judged.error}")
        self._print_the_rest(judged, f"{judged.new}: ", fields)

    def _print_the_rest(self, judged: Judged, prefix: str, fields: Mapping[str, Any]) -> None:
        records = [{**judged.to_dict(), **fields}] if self._as_json else judged.traces
        for record in records:
            print(json.dumps(record), flush=True)
        if result := judged.result:
            objection = None if result.verdict == "wrong" else judged.objection(self.max_slowdown)
            for warning in filter(None, [*result.warnings, objection]):
                warn(prefix + warning)


def judge_and_print(
    setup: CompareSetup, news: Sequence[str], options: Options, ray: str | None, printer: Printer
) -> bool:
    """Return whether every candidate passed."""
    with ExitStack() as stack:
        verdicts = stack.enter_context(closing(_Verdicts(news, printer)))
        task = stack.enter_context(open_task(setup, news))
        session = stack.enter_context(open_session(ray=ray))
        comparisons = stack.enter_context(session.comparisons(options, repeats=len(news) > 1))
        judge_each(task, comparisons, news, setup.wants_traces, verdicts.add, verdicts.show_progress)
    return not any(each.objection(printer.max_slowdown) for each in verdicts.known.values())


class _Verdicts:
    """Prints verdicts in the order of their candidates, and at the end a ranking.

    Until it is closed, whatever else is printed goes to standard error, where a terminal also shows a progress bar.
    """

    def __init__(self, news: Sequence[str], printer: Printer) -> None:
        self._count, self._width, self._printer = len(news), max(map(len, news)), printer
        self.known: dict[int, Judged] = {}  # by their places in `news`
        self._printed = 0
        self._started, self._next_redraw = time.monotonic(), 0.0
        self._screen = ExitStack()
        self._bar: Callable[[Progress], None] | None = None
        self._take_screen()

    def add(self, index: int, judged: Judged) -> None:
        self.known[index] = judged
        if self._printed in self.known:
            with self._printing():
                while self._printed in self.known:
                    self._printed += 1
                    self._print(self.known[self._printed - 1])

    def show_progress(self) -> None:
        now = time.monotonic()
        if not self._bar or now < self._next_redraw:
            return
        self._next_redraw = now + _REDRAW_S
        done, elapsed_s = len(self.known), now - self._started
        speedups = [each.speedup for each in self.known.values() if each.speedup]
        progress = Progress(
            job="comparing",
            done=done,
            total=self._count,
            failed=done - len(speedups),
            best=None,
            score=max(speedups, default=None),
            elapsed_s=elapsed_s,
            remaining_s=elapsed_s * (self._count - done) / done if done else None,
            status="",
            devices={},
        )
        self._bar(progress)

    def close(self) -> None:
        """After an interrupt, some verdicts may still be waiting for earlier ones."""
        self._screen.close()
        for index in sorted(each for each in self.known if each >= self._printed):
            self._print(self.known[index])
        if len(self.known) > 1 and self._printer.is_for_people:
            print()
            show_plainly(ranking([self.known[index] for index in sorted(self.known)]))

    def _print(self, judged: Judged) -> None:
        if self._count == 1:
            self._printer.whole(judged)
        else:
            self._printer.line(judged.new.ljust(self._width), judged)

    def _take_screen(self) -> None:
        self._screen.enter_context(stdout_to_stderr())
        if self._count > 1 and sys.stderr.isatty():
            self._bar, self._next_redraw = self._screen.enter_context(progress_display()), 0.0
            self.show_progress()

    @contextmanager
    def _printing(self) -> Iterator[None]:
        self._screen.close()
        try:
            yield
        finally:
            self._take_screen()
