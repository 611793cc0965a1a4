"""What `truetune check` finds of a stored pick."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from truetune.core.config import Config


@dataclass(frozen=True)
class Checked:
    """`status` is ok, lost, not_in_space, or the pick's failure. Times are in seconds, by workload label."""

    job: str
    device: str
    pick: Config
    status: str
    detail: str
    changed: bool  # the source, compiler, driver or inputs differ from those it was tuned with
    verified: str = "none"
    times: Mapping[str, float] = field(default_factory=dict)
    stored_times: Mapping[str, float] = field(default_factory=dict)
    compared: Sequence[Config] = ()
    warnings: Sequence[str] = ()
    seconds: float = 0.0
    picks: Mapping[str, "Checked"] = field(default_factory=dict)  # by workload, where each has its pick

    def to_dict(self) -> dict[str, Any]:
        """Return the outcome as `--json` prints it."""
        fields: dict[str, Any] = {
            "ok": self.status == "ok",
            "job": self.job,
            "device": self.device,
            "pick": self.pick,
            "status": self.status,
            "detail": self.detail,
            "changed": self.changed,
            "verified": self.verified,
            "times": self.times,
            "stored_times": self.stored_times,
            "compared": self.compared,
            "warnings": self.warnings,
            "seconds": self.seconds,
        }
        if self.picks:
            fields["picks"] = [{"workload": label, **each.to_dict()} for label, each in self.picks.items()]
        return fields


def together(picks: Mapping[str, Checked]) -> Checked:
    """Return the outcomes of all workloads as one, with the status of the first that failed."""
    found = picks.values()
    label, first = min(picks.items(), key=lambda each: each[1].status == "ok")
    needs_workload = first.status in ("lost", "not_in_space")  # a failed check already names its case
    return replace(
        first,
        detail=f"on {label}, {first.detail}" if needs_workload else first.detail,
        verified="none" if any(each.verified == "none" for each in found) else first.verified,
        times={name: time for each in found for name, time in each.times.items()},
        stored_times={name: time for each in found for name, time in each.stored_times.items()},
        compared=list(dict.fromkeys(config for each in found for config in each.compared)),
        warnings=list(dict.fromkeys(warning for each in found for warning in each.warnings)),
        picks=picks,
    )
