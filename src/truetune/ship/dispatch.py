"""A shipment as a numbered list of configs and a tree of tests, which each exporter writes in its language."""

import keyword
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.ship.axes import DispatchInput, points_of
from truetune.ship.cells import Branch, Cell, SizeSpan, leaves, partition
from truetune.ship.cover import fewest
from truetune.ship.guards import all_of, guard, reach_guard
from truetune.ship.shipment import Shipment, WorkloadEvidence

_OBJECT = re.compile(r"<[^<>]* at 0x[0-9a-f]+>")  # how Python prints an object that has no name
_NEAR_TIE = 0.005  # between tuned sizes, a config this far behind the best will do, if that saves one


class DispatchLeaf(NamedTuple):
    """What a dispatch function returns in one cell: the first config whose guard holds, or else `otherwise`.

    Configs go by their numbers. None means that no config is fit.
    """

    guarded: tuple[tuple[str, int], ...]
    otherwise: int | None


@dataclass(frozen=True)
class Dispatch:
    name: str
    configs: Sequence[Config]  # the first is the fallback
    inputs: Sequence[DispatchInput]
    tree: Branch[DispatchLeaf] | DispatchLeaf
    devices: Sequence[str]


def dispatch(shipment: Shipment) -> Dispatch:
    """Return a shipment's dispatch. A value that is not a size, and was not tuned, gets the fallback."""
    shipment.require_written_rules()
    _require_named_values(shipment)
    picks = shipment.picks
    tuned = [*((pick.arch, pick.workload) for pick in picks), *shipment.refused]
    inputs, points = points_of([workload for _, workload in tuned])
    if any(pick.arch for pick in picks):
        inputs.insert(0, DispatchInput(None, int, False))
        points = [(arch_number(arch), *point) for (arch, _), point in zip(tuned, points, strict=True)]
    unspanned = {index for index, each in enumerate(shipment.evidence) if each.between is None}
    tree = partition(inputs, points, set(range(len(points))) - unspanned)
    candidates = _candidates(shipment, list(leaves(tree)), inputs)
    numbers = {config: number for number, config in enumerate(dict.fromkeys([shipment.fallback, *shipment.configs]))}

    def leaf(cell: Cell) -> DispatchLeaf:
        guarded: list[tuple[str, int]] = []
        known = {index: each for index, each in cell.bounds.items() if not inputs[index].ordered}
        closest = _closest(cell, len(picks))
        rules = shipment.rules if closest is None else shipment.evidence[closest].rules
        for config in dict.fromkeys(candidates[id(cell)]):
            if closest is None:
                sizes = _clear_of_failures(shipment, config, inputs)
            else:
                sizes = _within_reach(shipment.evidence[closest], config, cell, points[closest], inputs)
            test = sizes and all_of([guard(rules, config, inputs, known), sizes])
            if test is False:
                continue
            number = numbers.setdefault(config, len(numbers))
            if test is True:
                return DispatchLeaf(tuple(guarded), number)
            guarded.append((test, number))
        return DispatchLeaf(tuple(guarded), None)

    chosen = _simplified(tree, leaf, inputs)
    return Dispatch(shipment.name, list(numbers), inputs, chosen, list(dict.fromkeys(pick.device for pick in picks)))


def _require_named_values(shipment: Shipment) -> None:
    """Refuse a workload that holds an object which is known only by its address."""
    for pick in shipment.picks:
        for axis, value in pick.workload.items():
            if found := _OBJECT.search(str(value)):
                raise InputError(
                    f"the axis {axis} of {shipment.name} has the value {found[0]}, which no other process can match. "
                    "Use numbers, text, types or tuples of them, and tune again."
                )


def _closest(cell: Cell, picked: int) -> int | None:
    """Return the tuned workload whose evidence counts in a cell. Only the first `picked` workloads have any."""
    near = {cell.own: 1.0} if cell.own is not None else cell.near or {}
    return max((each for each in near if each < picked), key=near.__getitem__, default=None)


def _within_reach(
    evidence: WorkloadEvidence, config: Config, cell: Cell, tuned: Sequence[Any], inputs: Sequence[DispatchInput]
) -> str | bool:
    """Return a guard that each size is that of the `tuned` point, or an untuned one that the config may serve."""
    tests = []
    for index, bound in cell.bounds.items():
        if not inputs[index].ordered or (limit := evidence.limit(config, inputs[index].label)) is None:
            continue
        within = reach_guard(limit, index)
        if isinstance(bound, SizeSpan):
            tests.append(within)
        elif index in cell.loose:
            tests.append(f"_{index} == {tuned[index]} or {within}" if within else f"_{index} == {tuned[index]}")
        else:
            tests.append(bound == tuned[index] or limit.covers(bound))
    return all_of(tests)


def _clear_of_failures(shipment: Shipment, fallback: Config, inputs: Sequence[DispatchInput]) -> str | bool:
    """Return a guard that keeps the fallback from sizes like those it failed on, for an untuned device or type."""
    numbers = {each.label: index for index, each in enumerate(inputs) if each.ordered}
    failures = [each for each in shipment.failures if each.config == fallback and each.axis in numbers]
    return all_of([reach_guard(each, numbers[each.axis]) for each in failures])


def _candidates(
    shipment: Shipment, cells: Sequence[Cell], inputs: Sequence[DispatchInput]
) -> dict[int, Sequence[Config]]:
    """Return each cell's configs in order of preference, by the cell's `id`. The first whose guard holds is used."""
    chains: dict[int, Sequence[Config]] = {}
    unplanned = {}  # the cells for which the tuning stored no choice, each with its configs' losses
    shares = [*(each.shares for each in shipment.evidence), *({} for _ in shipment.refused)]
    for cell in cells:
        if cell.own is None and cell.near is None:
            chains[id(cell)] = [shipment.fallback]
            continue
        if (closest := _closest(cell, len(shipment.picks))) is None:
            chains[id(cell)] = []
            continue
        own = shipment.evidence[closest]
        if cell.own is not None:
            has_others = own.between is None or (own.is_checked and cell.loose)
            others = own.for_untuned_sizes(sorted(own.shares, key=lambda e: -own.shares[e])) if has_others else []
            chains[id(cell)] = [shipment.picks[closest].config, *others]
        elif (planned := (own.between or {}).get(cell.key(inputs))) is not None:
            chains[id(cell)] = own.for_untuned_sizes(planned)
        else:
            losses = cell.ranking(shares)
            if ranking := {config: losses.get(config, 1.0) for config in own.for_untuned_sizes(losses)}:
                unplanned[id(cell)] = ranking
            chains[id(cell)] = []
    return chains | _sharing_configs(unplanned, shipment.configs)


def _sharing_configs(
    rankings: Mapping[int, Mapping[Config, float]], shipped: Sequence[Config]
) -> dict[int, Sequence[Config]]:
    """Return each cell's ranking, led by a near tie that adds as few configs as possible to those `shipped`."""
    if not rankings:
        return {}
    choices = []
    for ranking in rankings.values():
        first = next(iter(ranking))
        near_ties = {config: loss for config, loss in ranking.items() if loss <= _NEAR_TIE}
        choices.append(near_ties or {first: ranking[first]})
    chosen = fewest([*choices, *({config: 0.0} for config in shipped)])
    return {cell: [first, *rankings[cell]] for cell, first in zip(rankings, chosen, strict=False)}


def _simplified(
    tree: Branch[Cell] | Cell, leaf: Callable[[Cell], DispatchLeaf], inputs: Sequence[DispatchInput]
) -> Branch[DispatchLeaf] | DispatchLeaf:
    """Return the tree with a leaf in place of each cell, and without the tests that decide nothing."""
    if isinstance(tree, Cell):
        return leaf(tree)
    cases = [(value, _simplified(below, leaf, inputs)) for value, below in tree.cases]
    otherwise = _simplified(tree.otherwise, leaf, inputs)
    if inputs[tree.input].ordered:
        following = [*(below for _, below in cases[1:]), otherwise]
        cases = [case for case, above in zip(cases, following, strict=False) if case[1] != above]
    else:
        cases = [case for case in cases if case[1] != otherwise]
    return Branch(tree.input, cases, otherwise) if cases else otherwise


def arch_number(arch: str) -> int:
    """Return a compute capability as in `sm_90`, or 0 for a device that has none.

    >>> arch_number("9.0"), arch_number("12.1"), arch_number("")
    (90, 121, 0)
    """
    return int(arch.replace(".", "")) if re.fullmatch(r"[0-9]{1,3}\.[0-9]", arch) else 0


def identifiers(names: Iterable[str], reserved: Iterable[str] = ()) -> list[str]:
    """Return names that are safe in C and Python, and differ even in upper case.

    >>> identifiers(["x.dtype", "x dtype", "2d", "lambda"])
    ['x_dtype', 'x_dtype_2', 'x2d', 'lambda_2']
    """
    taken, found = {name.upper() for name in reserved}, []
    for name in names:
        plain = re.sub(r"(\{io\}|\[pow2\]|[^A-Za-z0-9])+", "_", name).strip("_")
        plain = spelt = plain if plain[:1].isalpha() else f"x{plain}"
        count = 1
        while spelt.upper() in taken or keyword.iskeyword(spelt):
            count += 1
            spelt = f"{plain}_{count}"
        taken.add(spelt.upper())
        found.append(spelt)
    return found
