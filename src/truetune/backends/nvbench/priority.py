"""What `-P0` keeps: the benchmarks and workloads that CCCL gives priority."""

import re
from collections.abc import Mapping

from truetune.backends.nvbench.axes import Overrides

_CUB = re.compile(
    r"cub\.bench\.((merge|radix)_sort\.(keys|pairs)|reduce\.(by_key|custom|sum)|scan\.exclusive\.(deterministic|sum)"
    r"|select\.(flagged|if|unique|unique_by_key)|transform\.(babelstream|fill))"
)
_ELSEWHERE = "scan", "reduce", "select", "sort", "transform.babelstream", "transform.fill"
_WITH_FEWER_TYPES = "cub.bench.merge_sort.pairs", "cub.bench.radix_sort.pairs", "cub.bench.select.unique_by_key"
_RARE_TYPES = {"OffsetT{ct}": {"I64"}, "KeyT{ct}": {"I16", "I128"}, "ValueT{ct}": {"I16", "I128"}}


def has_priority(name: str) -> bool:
    """Return whether a benchmark is one of P0.

    >>> [has_priority(name) for name in ("cub.bench.reduce.sum", "cub.bench.reduce.min", "thrust.bench.sort.keys")]
    [True, False, True]
    """
    if name.startswith("cub."):
        return bool(_CUB.fullmatch(name))
    return any(word in name for word in _ELSEWHERE) and not re.search("segmented|P[1-9]", name)


def keeps_types(name: str, point: Mapping[str, str]) -> bool:
    return name not in _WITH_FEWER_TYPES or not any(point.get(axis) in rare for axis, rare in _RARE_TYPES.items())


def narrowed(name: str, overrides: Overrides) -> Overrides:
    return {**overrides, "Entropy": ["1.000"]} if name == "cub.bench.merge_sort.pairs" else overrides
