"""From records to the configs worth shipping."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.record import Record, SizeRange
from truetune.core.trial import Status
from truetune.keys.versions import are_comparable
from truetune.ship.axes import family_of
from truetune.ship.cover import fewest
from truetune.stats.samples import regret
from truetune.stats.score import scored_trials

_MOST_WRONG = 16  # configs in `ShippedPick.wrong`


@dataclass(frozen=True)
class ShippedPick:
    """The config for one job, device and workload."""

    name: str
    device: str
    arch: str
    workload: dict[str, Any]
    config: Config
    is_verified: bool = True
    source: str = ""  # a hash of the kernel that was tuned, as in `JobInfo`; empty if unknown
    wrong: Sequence[Config] = ()  # the first configs that failed their check, and so must not stand in for it


@dataclass(frozen=True)
class WorkloadEvidence:
    """What a tuning found on one workload, besides its pick."""

    label: str
    shares: Mapping[Config, float]  # for each config that may be shipped: the best time divided by its own
    between: Mapping[str, Sequence[Config]] | None  # as in `Pick`; None where sizes go to the nearest tuned one
    rules: Sequence[str] = ()  # those of the job, and those under which its untuned sizes were checked
    is_checked: bool = False  # its outputs were compared, so an untuned size needs a config that was checked too
    default: Config | None = None  # if it passed here
    reaches: Mapping[tuple[Config, str], SizeRange] = field(default_factory=dict)  # by config and axis

    def limit(self, config: Config, axis: str) -> SizeRange | None:
        """Return the untuned sizes on an axis that a config may serve, or None if it may serve all.

        The default needs no proof: it serves all, unless it was seen to fail.
        """
        reach = self.reaches.get((config, axis), SizeRange(config, "", axis))
        if not self.is_checked or reach.is_whole or (config == self.default and not reach.failure):
            return None
        return reach

    def for_untuned_sizes(self, configs: Iterable[Config]) -> list[Config]:
        """Return those of the configs that may serve some untuned size, and then the default."""
        if not self.is_checked:
            return list(configs)
        default = [] if self.default is None else [self.default]
        proved = dict.fromkeys(reach.config for reach in self.reaches.values() if reach.step)
        found = [*(each for each in configs if each in proved or each in default), *default]
        if self.between is None:  # with one pick for all, a slow config was validated even where it was not timed
            found += proved
        return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Shipment:
    """All that is shipped under one job name, the most recently tuned first."""

    name: str
    picks: Sequence[ShippedPick]
    fallback: Config  # the default or, where that is missing or failed, the latest pick
    defaults: Mapping[str, Config | None]  # by device; None where it is missing or failed
    worst_loss: float  # the most that a pick is behind its workload's best, as a share
    untimed: int = 0  # how many configs passed but were dropped before some workload, where they might have won
    evidence: Sequence[WorkloadEvidence] = ()  # for each pick
    rules: Sequence[str] = ()
    function_rules: Sequence[str] = ()  # as in `JobInfo`
    refused: Sequence[tuple[str, Mapping[str, Any]]] = ()  # each architecture and workload on which no config was right

    def require_written_rules(self) -> None:
        """Refuse to choose by size where the choice could break a rule."""
        if self.function_rules:
            raise InputError(
                f"in {self.name}, {self.function_rules[0]} is a function of a size, which an export cannot test. "
                'Write it as text, such as "n % TILE == 0", and tune again; or export the tuned workloads as JSON.'
            )

    @property
    def failures(self) -> list[SizeRange]:
        """The reaches that a failure on an untuned size has cut short."""
        reaches = (reach for each in self.evidence for reach in each.reaches.values())
        return list(dict.fromkeys(reach for reach in reaches if reach.failure))

    @property
    def configs(self) -> list[Config]:
        return list(dict.fromkeys(pick.config for pick in self.picks))


def current(records: Sequence[Record]) -> list[Record]:
    """Return what is not superseded, each record with only the workloads that are still its own."""
    owned = zip(records, own_workloads(records), strict=True)
    return [replace(record, info=replace(record.info, workloads=own)) for record, own in owned if own]


def own_workloads(records: Sequence[Record]) -> Iterator[dict[str, Mapping[str, Any]]]:
    """Yield each record's workloads: each workload of a name and device belongs to its first, most recent, record."""
    seen: set[tuple[str, str, str]] = set()
    for info in (record.info for record in records):
        own = {label: values for label, values in info.workloads.items() if (info.name, info.device, label) not in seen}
        seen.update((info.name, info.device, label) for label in own)
        yield own


def why_outdated(records: Sequence[Record]) -> Iterator[str | None]:
    """Say, for each record, why it may not be of the kernel that was last tuned under its name and device."""
    latest = {(record.info.name, record.info.device): record.info for record in reversed(records)}
    for info in (record.info for record in records):
        newest = latest[info.name, info.device]
        if not (info.source and newest.source) or info.source == newest.source:
            yield None
        elif are_comparable(info, newest):
            yield "its source or compiler has changed since"
        else:
            yield "an older truetune tuned it, so its source cannot be matched with the latest tuning's"


def shipments(records: Sequence[Record], within: float) -> list[Shipment]:
    """Return, for each name, the fewest configs that come `within` a share of each workload's best."""
    by_name: dict[str, list[Record]] = {}
    for record in current(records):
        if record.baseline and record.pick and record.pick.configs:
            by_name.setdefault(record.info.name, []).append(record)
    return [shipment for name, group in by_name.items() if (shipment := _shipment(name, group, within)).picks]


class _Slot(NamedTuple):
    """One tuned workload of a shipment, before the configs that it ships are chosen."""

    pick: ShippedPick  # with the tuning's own pick as its config
    evidence: WorkloadEvidence
    losses: Mapping[Config, float]
    choices: Mapping[Config, float]  # the configs that would do, as `fewest` takes them


def _shipment(name: str, records: Sequence[Record], within: float) -> Shipment:
    slots = [slot for record in records for slot in _slots(record, records, within)]
    chosen = list(zip(slots, fewest([slot.choices for slot in slots]), strict=True))
    with_outputs = [record for record in records if record.has_outputs]
    return Shipment(
        name,
        picks=[replace(slot.pick, config=config) for slot, config in chosen],
        fallback=_fallback(records[0]),
        defaults={record.info.device: _working_default(record) for record in reversed(records)},
        worst_loss=max((slot.losses[config] for slot, config in chosen), default=0.0),
        untimed=sum(trial.partial for record in records if not record.info.each for trial in scored_trials(record)),
        evidence=[slot.evidence for slot in slots],
        rules=records[0].info.rules,
        function_rules=records[0].info.function_rules,
        refused=[(record.info.arch, each) for record in with_outputs for each in _failed_workloads(record)],
    )


def _slots(record: Record, records: Sequence[Record], within: float) -> Iterator[_Slot]:
    """Yield each workload of a record that has a pick. `records` are all those of its name, the latest first."""
    assert record.pick and record.baseline
    info, is_checked, reaches = record.info, record.has_outputs, _reaches(record, records)
    is_verified = record.baseline.verified != "none" and not record.pick.is_blind
    failed = (trial for trial in record.trials if not (trial.status is Status.OK or trial.status.never_finished))
    wrong = tuple(trial.config for trial in failed)[:_MOST_WRONG]
    rules = list(dict.fromkeys([*records[0].info.rules, *(record.pick.probed_under or ())]))
    for label, losses in _losses(record).items():
        pick = record.pick.each.get(label, record.pick)
        shippable = _among(losses, pick.validated)  # empty if the pick was withdrawn for a default that had failed
        if pick.best is None or not shippable:
            continue
        choices = _choices(shippable, within)
        # The pick was raced and confirmed, so it wins a tie. If made for this workload alone, it is always a choice.
        if pick.best in choices or ((info.each or len(info.weights) == 1) and pick.best in losses):
            choices[pick.best] = 0.0
        evidence = WorkloadEvidence(
            label,
            shares={config: 1 / (1 + loss) for config, loss in _among(losses, record.pick.validated).items()},
            between=record.pick.between if info.each else None,
            rules=rules,
            is_checked=is_checked,
            default=info.default if info.default in losses else None,
            reaches=reaches.get(family_of(info.workloads[label]), {}),
        )
        workload = dict(info.workloads[label])
        shipped = ShippedPick(info.name, info.device, info.arch, workload, pick.best, is_verified, info.source, wrong)
        yield _Slot(shipped, evidence, losses, choices)


def _choices(losses: Mapping[Config, float], within: float) -> dict[Config, float]:
    """Return the configs that lose at most `within`, or else the best. Their costs keep their order, from 0.5 to 1."""
    most = max(within, min(losses.values()))
    return {config: (1 + loss / (1 + loss + within)) / 2 for config, loss in losses.items() if loss <= most}


def _failed_workloads(record: Record) -> list[Mapping[str, Any]]:
    """Return the workloads on which no config passed, but for those that the default was only too slow for."""
    assert record.pick and record.baseline
    failed = {label for label, each in record.pick.each.items() if each.best is None}
    if record.baseline.dropped_at_s is None:
        failed |= record.info.workloads.keys() - set(record.baseline.workloads)
    return [values for label, values in record.info.workloads.items() if label in failed]


def _reaches(record: Record, records: Sequence[Record]) -> dict[str, dict[tuple[Config, str], SizeRange]]:
    """Return a record's reaches by family, config and axis. A failure in another tuning of the job counts here too."""
    assert record.pick
    alike = record.info.device, record.pick.probed_under
    others = [e.pick for e in records if e.pick and (e.info.device, e.pick.probed_under) == alike]
    found: dict[str, dict[tuple[Config, str], SizeRange]] = {}
    passed = {trial.config for trial in record.trials if trial.status is Status.OK}
    shippable = passed if record.pick.validated is None else passed & {*record.pick.validated, record.info.default}
    for reach in (each for each in record.pick.reaches if each.config in shippable):
        found.setdefault(reach.family, {})[reach.config, reach.axis] = reach
    for reach in (each for pick in others for each in pick.reaches if each.failure and not each.step):
        found.setdefault(reach.family, {})[reach.config, reach.axis] = reach
    return found


def _fallback(record: Record) -> Config:
    """Return the default. Where that is missing or failed, prefer a pick that failed on no untuned size."""
    assert record.pick
    if (default := _working_default(record)) is not None:
        return default
    failed = {reach.config for reach in record.pick.reaches if reach.failure}
    proved = {reach.config for reach in record.pick.reaches if reach.step} - failed
    shippable = [*record.pick.configs, *(record.pick.validated or ())]
    return next((each for each in shippable if each in proved), shippable[0])


def _among(losses: dict[Config, float], validated: Sequence[Config] | None) -> dict[Config, float]:
    """Return the losses of the configs that may be shipped."""
    return losses if validated is None else {config: losses[config] for config in validated if config in losses}


def _working_default(record: Record) -> Config | None:
    """Return the default, unless it failed. It may have failed after the verdict, when checked for an export."""
    if not record.pick or record.pick.verdict in ("default_failed", "none"):
        return None
    default = record.info.default
    return None if any(each.config == default and each.status is not Status.OK for each in record.trials) else default


def _losses(record: Record) -> dict[str, dict[Config, float]]:
    """Return, for each workload, the share by which each config that passed is behind the best, forgiving a tick."""
    assert record.baseline
    trials, tick = [trial for trial in scored_trials(record) if trial.score is not None], record.baseline.tick
    found = {}
    for label in record.info.workloads:
        if timed := [trial for trial in trials if label in trial.speedups]:
            top = max(timed, key=lambda trial: trial.speedups[label])
            best = top.times[label]
            # Speedups, unlike times, are free of drift, so each config's time is worked out from its speedup.
            times = {trial.config: best * (top.speedups[label] / trial.speedups[label]) for trial in timed}
            found[label] = {config: regret(time, best, tick) - 1 for config, time in times.items()}
    return found
