"""Records as rows and JSON, and back."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from truetune.core.config import Config
from truetune.core.record import Baseline, JobInfo, Pick
from truetune.core.trial import Round, Status, Trial, altered

_decode = json.JSONDecoder().raw_decode  # twice as fast as `loads` on a short text
_STATUSES = {status.value: status for status in Status}


def to_json(value: JobInfo | Baseline | Pick) -> str:
    return json.dumps(vars(value), default=lambda other: getattr(other, "__name__", str(other)))


def _config(values: dict[str, Any] | None) -> Config | None:
    return None if values is None else Config(values)


def info_from(text: str) -> JobInfo:
    fields = json.loads(text)
    return JobInfo(**fields | {"default": _config(fields["default"])})


def baseline_from(text: str) -> Baseline:
    fields = json.loads(text)
    return Baseline(**fields | {"config": Config(fields["config"])})


def pick_from(text: str) -> Pick:
    fields = json.loads(text)
    interval = fields["interval"] and tuple(fields["interval"])
    ties = [Config(tie) for tie in fields["ties"]]
    return Pick(**fields | {"best": _config(fields["best"]), "interval": interval, "ties": ties})


TRIAL_COLUMNS = "config, status, detail, variant, signature, usage, limit_s, elapsed_s"


def trial_row(trial: Trial) -> tuple[Any, ...]:
    detail = trial.detail.encode(errors="replace").decode()
    text = trial.config.key, trial.status.value, detail, trial.variant, trial.signature, json.dumps(trial.usage)
    return (*text, trial.limit_s, trial.elapsed_s)


def trials_from(rows: Iterable[tuple[Any, ...]], names: Iterable[str]) -> Iterator[Trial]:
    """`names` gives the order of the parameters, which a config's key does not keep."""
    order, blank = dict.fromkeys(names), Trial(Config(), Status.OK)
    for key, status, detail, variant, signature, usage, limit_s, elapsed_s in rows:
        values, _ = _decode(key)
        present = order if order.keys() == values.keys() else {name: None for name in order if name in values}
        yield altered(
            blank,
            config=Config(present, **values),
            status=_STATUSES[status],
            detail=detail,
            usage={} if usage == "{}" else _decode(usage)[0],
            limit_s=limit_s,
            elapsed_s=elapsed_s,
            variant=variant,
            signature=signature,
        )


ROUND_COLUMNS = "workload, device, anchor, samples, confirms"


def round_row(round: Round) -> tuple[Any, ...]:
    return round.workload, round.device, round.anchor, json.dumps(round.samples), round.confirms


def round_from(row: tuple[Any, ...]) -> Round:
    workload, device, anchor, samples, confirms = row
    return Round(workload, device, anchor, json.loads(samples), bool(confirms))
