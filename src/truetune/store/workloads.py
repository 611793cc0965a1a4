"""Finding jobs by their workloads. A decorated kernel has a job for each key, so no look-up may read them all."""

import heapq
import json
import math
from bisect import insort
from collections.abc import Iterable, Iterator, Mapping
from sqlite3 import Connection
from typing import Any, NamedTuple

Point = Mapping[str, Any]  # a workload's values, by axis

_UNLIKE = 4.0  # the distance, in doublings, between two different values that are not sizes


class Wanted(NamedTuple):
    """A call that needs a pick. Of equally near jobs, those for the same `request` go first, and then the latest."""

    name: str
    device: str
    source: str
    point: Point
    request: str  # a hash of the source with the call's constants and settings, as in `JobInfo.parts`


def distance(point: Point, other: Point) -> float:
    """Return how far apart two workloads are, in doublings of their sizes.

    >>> distance({"n": 64, "kind": "a"}, {"n": 256, "kind": "a"}), distance({"kind": "a"}, {"kind": "b"})
    (2.0, 4.0)
    """
    total = 0.0
    for name, mine in point.items():
        theirs = other.get(name)
        if _is_size(mine) and _is_size(theirs):
            total += abs(math.log2((mine or 0.5) / (theirs or 0.5)))
        elif repr(mine) != repr(theirs):
            total += _UNLIKE
    return total


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def _size(point: Point) -> float:
    """Return the sum of the sizes' logarithms.

    For workloads with the same axes, the `distance` is at least the difference of these sums, which bounds the search.
    """
    return sum(math.log2(value or 0.5) for value in point.values() if _is_size(value))


def index_workloads(
    sql: Connection, job: int, name: str, device: str, source: str, points: Mapping[str, Point]
) -> None:
    sql.execute("DELETE FROM workloads WHERE job = ?", [job])
    sql.executemany(
        "INSERT INTO workloads VALUES (?, ?, ?, ?, ?, ?, ?)",
        [
            (job, json.dumps(label), name, device, source, _size(each), json.dumps(each))
            for label, each in points.items()
        ],
    )


def jobs_on(sql: Connection, name: str, device: str, labels: Iterable[str]) -> list[int]:
    """Return the jobs that have any of these workloads, the most recently tuned first."""
    query = "SELECT used, job FROM workloads AS w JOIN jobs ON id = job WHERE w.name = ? AND device = ? AND label = ?"
    found = {row for label in labels for row in sql.execute(query, [name, device, json.dumps(label)])}
    return [job for _, job in sorted(found, reverse=True)]


def nearest(sql: Connection, wanted: Wanted, count: int) -> list[tuple[int, Point]]:
    """Return the nearest workloads whose job has a pick, each with that job.

    The search goes outwards from the wanted size, until no further workload can be nearer than those found.
    """
    own = _size(wanted.point)

    def outwards(side: str) -> Iterator[tuple[Any, ...]]:
        yield from sql.execute(
            "SELECT abs(size - :own), json_extract(info, '$.parts.source') IS NOT :request, used, id, point"
            " FROM workloads AS w CROSS JOIN jobs ON id = w.job CROSS JOIN picks ON picks.job = id"
            f" WHERE w.name = :name AND device = :device AND source = :source AND best IS NOT NULL AND {side}",
            {"own": own, **wanted._asdict()},
        )

    found: list[tuple[float, bool, float, int, str]] = []
    larger, smaller = outwards("size >= :own ORDER BY size"), outwards("size < :own ORDER BY size DESC")
    for gap, is_other_request, used, job, text in heapq.merge(larger, smaller):
        if len(found) >= count and gap > found[count - 1][0] + 1e-9:
            break
        insort(found, (distance(wanted.point, json.loads(text)), is_other_request, -used, job, text))
    return [(job, json.loads(text)) for *_, job, text in found[:count]]
