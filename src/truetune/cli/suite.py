"""`truetune suite`."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from truetune.cli.errors import warn
from truetune.cli.flags import DEFAULT_STORE, Flags, with_flags
from truetune.core.errors import InputError, placed, suggest
from truetune.core.units import counted

if TYPE_CHECKING:
    from truetune.backends.nvbench.axes import Overrides
    from truetune.backends.nvbench.suite import Benchmark
    from truetune.cases.job import Job
    from truetune.core.result import Result


@with_flags
def suite(
    folder: Annotated[Path, Argument(help="A CCCL-style CMake build folder, or a folder of annotated .cu files.")],
    flags: Flags,
    pattern: Annotated[str, Option("-R", metavar="REGEX", help="The benchmarks whose names start with a match.")] = "",
    axis: Annotated[
        list[str] | None, Option("-a", "--args", metavar="'AXIS=[A,B]'", help="Replace an axis's values. Repeatable.")
    ] = None,
    only_list: Annotated[bool, Option("-l", "--list-benches", help="List the benchmarks and build nothing.")] = False,
    num_shards: Annotated[int, Option(metavar="N", help="Split the benchmarks into this many shards.")] = 1,
    run_shard: Annotated[int, Option(metavar="I", help="The shard to tune, from 0.")] = 0,
    priority_only: Annotated[bool, Option("-P0", help="Only CCCL's priority benchmarks and workloads.")] = False,
) -> None:
    """Tune annotated NVBench benchmarks."""
    from truetune.backends.nvbench.axes import parse_overrides
    from truetune.backends.nvbench.suite import find_benchmarks

    overrides = parse_overrides(axis or ())
    announce = partial(print, file=sys.stderr)
    benchmarks = find_benchmarks(folder, pattern, num_shards, run_shard, announce, priority_only)
    if only_list:
        _list(benchmarks, flags.json)
    elif not benchmarks:
        warn(f"shard {run_shard} is empty, as there are fewer benchmarks than shards.")
    else:
        _tune(_with_ranges(benchmarks, sharded=num_shards > 1), overrides, priority_only, flags)


def _list(benchmarks: Iterable["Benchmark"], as_json: bool) -> None:
    from truetune.space.ranges import count_variants

    for benchmark in benchmarks:
        count = count_variants(benchmark.ranges) if benchmark.ranges else 0
        spans = {each: f"{each.values.start}:{each.values.stop - 1}:{each.values.step}" for each in benchmark.ranges}
        if as_json:
            ranges = [{"macro": each.macro, "short": each.short, "range": span} for each, span in spans.items()]
            print(json.dumps({"benchmark": benchmark.name, "variants": count, "ranges": ranges}))
        else:
            print(f"{benchmark.name}: {counted(count, 'variant')}")
            for each, span in spans.items():
                print(f"  {each.macro} {each.short} {span}")


def _with_ranges(benchmarks: Sequence["Benchmark"], sharded: bool) -> list["Benchmark"]:
    tunable = [benchmark for benchmark in benchmarks if benchmark.ranges]
    if bare := ", ".join(benchmark.name for benchmark in benchmarks if not benchmark.ranges):
        if not tunable and not sharded:
            raise InputError(f"nothing to tune in {bare}: add %RANGE% lines, or configure with CUB_ENABLE_TUNING=ON.")
        warn(f"skipped, for want of %RANGE% lines: {bare}")
    return tunable


def _tune(benchmarks: Sequence["Benchmark"], overrides: "Overrides", priority_only: bool, flags: Flags) -> None:
    from truetune.cli.output import show_plainly
    from truetune.cli.runner import run_jobs
    from truetune.report.ranking import table

    short_names: dict[str, str] = {}

    def jobs() -> Iterator["Job"]:
        _refuse_unknown_axes(benchmarks, overrides)
        for benchmark in benchmarks:
            short_names.clear()
            short_names.update({each.macro: each.short for each in benchmark.ranges})
            with placed(benchmark.name):
                found = benchmark.jobs(overrides, priority_only)
            yield from found

    def show_ranking(result: "Result") -> None:
        show_plainly(table(result, short_names))
        print(flush=True)

    run_jobs(jobs(), flags, (flags.db or DEFAULT_STORE).absolute(), after=show_ranking)


def _refuse_unknown_axes(benchmarks: Sequence["Benchmark"], overrides: "Overrides") -> None:
    """A benchmark tells its axes only once it is built, so build only as many as it takes to find each name."""
    known: set[str] = set()
    for benchmark in benchmarks:
        if overrides.keys() <= known:
            return
        with placed(benchmark.name):
            known |= benchmark.axis_names()
    if benchmarks and (unknown := overrides.keys() - known):
        name = min(unknown)
        raise InputError(f"-a names {name}, which is not an axis of any chosen benchmark. {suggest(name, known)}")
