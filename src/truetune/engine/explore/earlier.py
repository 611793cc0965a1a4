"""Earlier tunings of a job, whose key is not the one that it has now."""

from collections.abc import Sequence

from truetune.core.config import Config
from truetune.core.notices import Kind, Notice
from truetune.core.record import JobInfo
from truetune.engine.session.problem import Problem
from truetune.keys.versions import are_comparable
from truetune.store import Store

_LOOKED_AT = 12  # the most stored jobs that are read


def difference(old: JobInfo, new: JobInfo) -> tuple[bool, ...]:
    """Return a key by which the tuning that is most like a job sorts first."""
    return old.workloads.keys() != new.workloads.keys(), old.source != new.source, old.each != new.each


def closest(store: Store, info: JobInfo) -> JobInfo | None:
    """Return the tuning that is most like a job, or else the latest of its name."""
    jobs = store.jobs_like(info)[:_LOOKED_AT] or store.jobs(info.name, limit=1)
    return min((job.info() for job in jobs), key=lambda old: difference(old, info), default=None)


def picks_of_older_releases(problem: Problem, store: Store) -> list[Config]:
    """Return what older releases picked for the job's workloads. Their trials cannot be reused, so these go first."""
    jobs = [job for job in store.jobs_like(problem.info)[:_LOOKED_AT] if not are_comparable(job.info(), problem.info)]
    picked = [config for job in jobs if (pick := job.record().pick) for config in pick.configs]
    return [config for config in dict.fromkeys(picked) if problem.offers(config)]


def has_changed(old: JobInfo, new: JobInfo) -> bool:
    """Return whether a job is known to differ from a tuning with another key."""
    if are_comparable(old, new):
        return True
    has_other_driver = old.parts.get("device") not in (None, new.parts["device"])
    return has_other_driver or old.workloads.keys() != new.workloads.keys() or old.default != new.default


def doubts(old: JobInfo, new: JobInfo) -> Sequence[Notice]:
    """Return a notice if `has_changed` could have missed an edit."""
    if are_comparable(old, new) or old.source == new.source:
        return []
    return [Notice(Kind.SOURCE_UNKNOWN)]
