"""Picks as the table that vLLM and SGLang load: a config for each size, of which they run the nearest."""

import json
from collections.abc import Sequence

from truetune.core.errors import InputError, suggest
from truetune.formats.marks import TABLE_END
from truetune.ship.cells import around
from truetune.ship.shipment import Shipment


def write_table(shipments: Sequence[Shipment], axis: str | None) -> str:
    """Each entry serves the sizes around it too, so it holds the config that was checked on those, if one was."""
    if len(shipments) > 1:
        raise InputError(f"a table holds one job. Choose with --job: {', '.join(each.name for each in shipments)}.")
    (shipment,) = shipments
    if len(devices := sorted({pick.device for pick in shipment.picks})) > 1:
        raise InputError(f"a table holds one device. Choose with --device: {', '.join(devices)}.")
    axis, table = _axis(shipment, axis), {}
    for pick, evidence in zip(shipment.picks, shipment.evidence, strict=True):
        if type(size := pick.workload[axis]) is not int:
            raise InputError(f"a table's axis must hold whole numbers, but {axis} has the value {size!r}.")
        if not (checked := (evidence.between or {}).get(around(evidence.label), [pick.config])):
            raise InputError(
                f"no one config is fit for all the sizes around {axis}={size}, and a table cannot test rules. "
                "Export a Python module or a header."
            )
        table[size] = checked[0]
    return json.dumps({str(size): table[size] for size in sorted(table)}, indent=4) + "\n" + TABLE_END


def _axis(shipment: Shipment, given: str | None) -> str:
    workloads = [pick.workload for pick in shipment.picks]
    if not (axes := list(workloads[0])):
        raise InputError(f"{shipment.name} has no workload axis to make a table of. Tune it with workloads.")
    if given is not None and given not in axes:
        raise InputError(f"--axis names {given}, which is not a workload axis. {suggest(given, axes)}")
    varied = [name for name in axes if any(each.get(name) != workloads[0][name] for each in workloads)]
    axis = given or (varied or axes)[0]
    if others := [name for name in varied if name != axis]:
        raise InputError(
            f"a table has one axis, but {' and '.join(others)} varies besides {axis}. "
            f"Tune a job of its own name for each {others[0]}, or export a Python module."
        )
    return axis
