"""Records as rows and JSON, and back.

Each stored field is spelt out here, so that renaming one in the code cannot change the format. Only notices are stored
under their names in the code. A new field needs a step in `schema.py`, which adds it to the older rows.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from truetune.core.config import Config, from_json
from truetune.core.notices import Kind, Notice
from truetune.core.record import Baseline, JobInfo, Pick, SizeRange
from truetune.core.trial import Cause, Failure, Round, Status, Trial, altered
from truetune.core.workload import canonical

_decode = json.JSONDecoder().raw_decode  # twice as fast as `loads` on a short text
_STATUSES = {status.value: status for status in Status}


def _config(values: dict[str, Any] | None) -> Config | None:
    return None if values is None else Config.from_json(values)


def _notice_fields(notices: Iterable[Notice]) -> list[Any]:
    return [[each.kind.name, each.values] for each in notices]


def _notices(fields: list[Any]) -> list[Notice]:
    return [Notice(Kind[name], **values) for name, values in fields]


def info_json(info: JobInfo) -> str:
    fields = {
        "name": info.name,
        "device": info.device,
        "arch": info.arch,
        "parameters": {name: list(values) for name, values in info.parameters.items()},
        "size": info.size,
        "default": info.default,
        "weights": info.weights,
        "workloads": canonical(info.workloads),
        "max_slowdown": None if info.max_slowdown is None else float(info.max_slowdown),
        "short_names": dict(info.short_names),
        "source": info.source,
        "parts": dict(info.parts),
        "each": info.each,
        "rules": list(info.rules),
        "function_rules": list(info.function_rules),
    }
    return json.dumps(fields)


def info_from(text: str) -> JobInfo:
    fields = json.loads(text)
    return JobInfo(
        name=fields["name"],
        device=fields["device"],
        arch=fields["arch"],
        parameters={name: list(from_json(values)) for name, values in fields["parameters"].items()},
        size=fields["size"],
        default=_config(fields["default"]),
        weights=fields["weights"],
        workloads=fields["workloads"],
        max_slowdown=fields["max_slowdown"],
        short_names=fields["short_names"],
        source=fields["source"],
        parts=fields["parts"],
        each=fields["each"],
        rules=fields["rules"],
        function_rules=fields["function_rules"],
    )


def baseline_json(baseline: Baseline) -> str:
    fields = {
        "config": baseline.config,
        "variant": baseline.variant,
        "workloads": baseline.workloads,
        "verified": baseline.verified,
        "tick": baseline.tick,
        "first_s": baseline.first_s,
        "signature": baseline.signature,
        "notices": _notice_fields(baseline.notices),
        "dropped_at_s": baseline.dropped_at_s,
        "stand_ins": baseline.stand_ins,
    }
    return json.dumps(fields)


def baseline_from(text: str) -> Baseline:
    fields = json.loads(text)
    return Baseline(
        config=Config.from_json(fields["config"]),
        variant=fields["variant"],
        workloads=fields["workloads"],
        verified=fields["verified"],
        tick=fields["tick"],
        first_s=fields["first_s"],
        signature=fields["signature"],
        notices=_notices(fields["notices"]),
        dropped_at_s=fields["dropped_at_s"],
        stand_ins={label: Config.from_json(each) for label, each in fields["stand_ins"].items()},
    )


def pick_json(pick: Pick) -> str:
    return json.dumps(_pick_fields(pick))


def _pick_fields(pick: Pick) -> dict[str, Any]:
    return {
        "best": pick.best,
        "verdict": pick.verdict,
        "speedup": pick.speedup,
        "interval": pick.interval,
        "ties": pick.ties,
        "times": pick.times,
        "default_times": pick.default_times,
        "error": pick.error,
        "accuracy": pick.accuracy,
        "notices": _notice_fields(pick.notices),
        "search": pick.search,
        "basis": pick.basis,
        "request": pick.request,
        "checked": pick.checked,
        "is_blind": pick.is_blind,
        "validated": pick.validated,
        "each": {label: _pick_fields(each) for label, each in pick.each.items()},
        "between": pick.between,
        "reaches": [[e.config, e.family, e.axis, e.step, e.least, e.most, e.failure] for e in pick.reaches],
        "probed_under": pick.probed_under,
        "unserved": pick.unserved,
        "objective": pick.objective,
        "joules": pick.joules,
        "default_joules": pick.default_joules,
        "metrics": pick.metrics,
        "timer": pick.timer,
        "kernels": pick.kernels,
        "roofline": pick.roofline,
    }


def pick_from(text: str) -> Pick:
    return _pick(json.loads(text))


def _pick(fields: dict[str, Any]) -> Pick:
    return Pick(
        best=_config(fields["best"]),
        verdict=fields["verdict"],
        speedup=fields["speedup"],
        interval=fields["interval"] and tuple(fields["interval"]),
        ties=[Config.from_json(tie) for tie in fields["ties"]],
        times=fields["times"],
        default_times=fields["default_times"],
        error=fields["error"],
        accuracy=fields["accuracy"],
        notices=_notices(fields["notices"]),
        search=fields["search"],
        basis=fields["basis"],
        request=fields["request"],
        checked=fields["checked"],
        is_blind=fields["is_blind"],
        validated=fields["validated"] and [Config.from_json(each) for each in fields["validated"]],
        each={label: _pick(each) for label, each in fields["each"].items()},
        between={key: list(map(Config.from_json, each)) for key, each in fields["between"].items()},
        reaches=[SizeRange(Config.from_json(config), *rest) for config, *rest in fields["reaches"]],
        probed_under=fields["probed_under"],
        unserved=fields["unserved"],
        objective=fields["objective"],
        joules=fields["joules"],
        default_joules=fields["default_joules"],
        metrics=fields["metrics"],
        timer=fields["timer"],
        kernels=fields["kernels"],
        roofline=fields["roofline"],
    )


TRIAL_COLUMNS = "config, status, detail, variant, signature, usage, limit_s, elapsed_s, failures, metrics, cause"


def trial_row(trial: Trial) -> tuple[Any, ...]:
    detail = trial.detail.encode(errors="replace").decode()
    text = trial.config.key, trial.status.value, detail, trial.variant, trial.signature, json.dumps(trial.usage)
    failures = {label: [each.status.value, each.detail, each.limit_s] for label, each in trial.failures.items()}
    return (*text, trial.limit_s, trial.elapsed_s, json.dumps(failures), json.dumps(trial.metrics), trial.cause)


def _failures(text: str) -> dict[str, Failure]:
    return {label: Failure(_STATUSES[status], *rest) for label, (status, *rest) in _decode(text)[0].items()}


def trials_from(rows: Iterable[tuple[Any, ...]], names: Iterable[str]) -> Iterator[Trial]:
    """Yield the trials in some rows. `names` gives the order of the parameters, which a config's key does not keep."""
    order, blank = dict.fromkeys(names), Trial(Config(), Status.OK)
    for key, status, detail, variant, signature, usage, limit_s, elapsed_s, failures, metrics, cause in rows:
        values, _ = _decode(key)
        if "[" in key:  # only then may it hold lists, which must become tuples
            values = Config.from_json(values)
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
            failures=blank.failures if failures == "{}" else _failures(failures),
            metrics=blank.metrics if metrics == "{}" else _decode(metrics)[0],
            cause=cause and Cause(cause),
        )


ROUND_COLUMNS = "workload, device, anchor, samples, confirms, metric"


def round_row(round: Round) -> tuple[Any, ...]:
    return round.workload, round.device, round.anchor, json.dumps(round.samples), round.confirms, round.metric


def round_from(row: tuple[Any, ...]) -> Round:
    workload, device, anchor, samples, confirms, metric = row
    return Round(workload, device, anchor, json.loads(samples), bool(confirms), metric)
