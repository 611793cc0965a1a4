"""Picks as the table that vLLM and SGLang load: a config for each size, of which they run the nearest."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truetune.core.config import Config, from_json
from truetune.core.errors import InputError, suggest
from truetune.formats.marks import TABLE_END
from truetune.ship.cells import SizeSpan, around
from truetune.ship.shipment import Shipment, ShippedPick, WorkloadEvidence
from truetune.ship.sizes import is_nearest, sizes_in
from truetune.space.expression import Expression


def write_table(table: Mapping[str, Config]) -> str:
    return json.dumps(table, indent=4) + "\n" + TABLE_END


def table_of(shipments: Sequence[Shipment], axis: str | None) -> dict[str, Config]:
    """Return a config for each tuned size.

    An entry serves the sizes around it too, so it holds a config that was checked on those, or else the default.
    """
    if len(shipments) > 1:
        raise InputError(f"a table holds one job. Choose with --job: {', '.join(each.name for each in shipments)}.")
    (shipment,) = shipments
    if len(devices := sorted({pick.device for pick in shipment.picks})) > 1:
        raise InputError(f"a table holds one device. Choose with --device: {', '.join(devices)}.")
    shipment.require_written_rules()
    axis = _axis(shipment, axis)
    if odd := [pick.workload[axis] for pick in shipment.picks if type(pick.workload[axis]) is not int]:
        raise InputError(f"a table's axis must hold whole numbers, but {axis} has the value {odd[0]!r}.")
    if shipment.refused:
        raise InputError(
            f"no config passed on {Config(shipment.refused[0][1]).label}, and a table would give it one. "
            "Mend the kernel, or export a Python module or a header."
        )
    tuned = sorted(zip(shipment.picks, shipment.evidence, strict=True), key=lambda each: each[0].workload[axis])
    ends, table = [None, *(pick.workload[axis] for pick, _ in tuned), None], {}
    for (pick, evidence), below, above in zip(tuned, ends, ends[2:], strict=False):
        size = pick.workload[axis]
        spans = SizeSpan(below, size), SizeSpan(size, above)
        served = [each for span in spans for each in sizes_in(span) if is_nearest(size, each, span)]
        table[str(size)] = _entry(pick, evidence, axis, served)
    return table


def _entry(pick: ShippedPick, evidence: WorkloadEvidence, axis: str, served: Sequence[int]) -> Config:
    """Return the best config that is fit for a tuned size and for `served`, a sample of the sizes around it."""
    if not served:
        return pick.config
    ranking = [pick.config, *sorted(evidence.shares, key=lambda each: -evidence.shares[each])]
    planned = (evidence.between or {}).get(around(evidence.label), [])
    candidates = evidence.for_untuned_sizes([*planned, *ranking])
    rules = [Expression(each) for each in evidence.rules]
    sized = {size: pick.workload | {axis: size} for size in (*served, pick.workload[axis])}
    # A size on which no config keeps the rules is not one that the op takes.
    taken = [size for size in served if any(_keeps(rules, config, sized[size]) for config in [*ranking, *candidates])]
    for config in candidates:
        limit = evidence.limit(config, axis)
        keeps_the_rules = all(_keeps(rules, config, sized[size]) for size in (*taken, pick.workload[axis]))
        if keeps_the_rules and (limit is None or all(map(limit.covers, taken))):
            return config
    raise InputError(
        f"no one config is fit for all the sizes around {axis}={pick.workload[axis]}, and a table cannot test a size. "
        "Export a Python module or a header. If the op takes only some sizes, say which in a rule."
    )


def _keeps(rules: Iterable[Expression], config: Config, workload: Mapping[str, Any]) -> bool:
    values = {**config, **{name: from_json(value) for name, value in workload.items()}}
    try:
        return all(rule(values) for rule in rules if all(config.get(name, True) is not None for name in rule.names))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return False


def _axis(shipment: Shipment, given: str | None) -> str:
    workloads = [pick.workload for pick in shipment.picks]
    axes = list(workloads[0])
    if unlike := [each for each in workloads if each.keys() != workloads[0].keys()]:
        first, other = (", ".join(each) or "none" for each in (workloads[0], unlike[0]))
        raise InputError(
            f"the workloads of {shipment.name} differ in their axes ({first}, but also {other}), and a table has one. "
            "Export a Python module or a header."
        )
    if not axes:
        raise InputError(f"{shipment.name} has no workload axis to make a table of. Tune it with workloads.")
    if given is not None and given not in axes:
        raise InputError(f"--axis names {given}, which is not a workload axis. {suggest(given, axes)}")
    varied = [name for name in axes if any(each[name] != workloads[0][name] for each in workloads)]
    axis = given or (varied or axes)[0]
    if others := [name for name in varied if name != axis]:
        raise InputError(
            f"a table has one axis, but {' and '.join(others)} varies besides {axis}. "
            f"Tune a job of its own name for each {others[0]}, or export a Python module."
        )
    return axis
