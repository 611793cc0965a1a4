"""What a run may take from the store, and why it may not."""

from dataclasses import replace

from truetune.core.notices import Kind, Notice
from truetune.core.record import Pick
from truetune.core.trial import Failure
from truetune.engine.decide.validate import ValidateStage
from truetune.engine.decide.validate_once import with_validation
from truetune.engine.explore.agreement import rests_on_agreement, witnesses
from truetune.engine.explore.earlier import closest
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.device import BaselineFails, DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import wait
from truetune.keys.digest import digest
from truetune.keys.versions import are_comparable
from truetune.store import Store, StoredJob

_CAUSES = {
    "compiler": "the compiler",
    "source": "the source",
    "checks": "the tolerance or compare",
    "device": "the device or its driver",
    "shapes": "the inputs",
    "values": "the inputs",
}


class StalePick(Exception):
    """The stored pick fails its check, so something that no hash covers has changed."""

    def __init__(self, notice: Notice) -> None:
        self.notice = notice


def find_stored(problem: Problem, store: Store) -> StoredJob | None:
    return store.find(stored_key(problem, store))


def stored_key(problem: Problem, store: Store) -> str:
    """Return the job's key. Stored work is passed over if its baseline has since changed or left the space."""
    key = problem.key
    while (found := store.find(key)) and (baseline := found.baseline()):
        configs = baseline.configs
        if all(map(problem.offers, configs)) and baseline.signature == problem.joint_signature(configs):
            break
        key = digest(key)
    return key


def why_not_reused(problem: Problem, store: Store) -> list[Notice]:
    """Say, in at most one notice, why the trials of an earlier job of this name do not serve."""
    new = problem.info
    has_job_per_key = problem.backend.traits.hosting.in_process  # a decorated kernel has many jobs of one name
    if find_stored(problem, store) or not (old := closest(store, new)):
        return []
    if not are_comparable(old, new):
        if has_job_per_key and old.workloads.keys() != new.workloads.keys():
            return []
        return [Notice(Kind.OTHER_VERSION)]
    changed = {part for part, key in old.parts.items() if new.parts.get(part) != key}
    if has_job_per_key and not changed & {"compiler", "source", "device"}:
        return []  # this is another key's job, and no rerun
    if "compiler" in changed:  # the hash of the source covers the compiler too
        changed.discard("source")
    if "checks" in changed:  # the hash of the values covers the checks, and so may that of the source
        changed -= {"values", "source"} if old.source == new.source else {"values"}
    causes = list(dict.fromkeys(cause for part, cause in _CAUSES.items() if part in changed))
    causes = causes or ["the default config" if "default" in changed else "the inputs or the baseline"]
    parts = " and ".join(causes)
    if "values" in changed and problem.cases.are_unseeded():
        return [Notice(Kind.UNSEEDED, parts=parts)]
    if "values" in changed and "shapes" not in changed:
        return [Notice(Kind.PERHAPS_UNSEEDED, parts=parts)]
    return [Notice(Kind.JOB_CHANGED, parts=parts)]


async def checked_again(problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker, pick: Pick) -> Pick:
    """Return a stored pick once it, and all that may be shipped with it, have passed their checks anew."""
    if not pick.configs or not problem.backend.traits.checking.verifies:
        return pick
    standings = log.standings
    workloads, own = standings.baseline.workloads, log.trials[pick.configs[0]].variant
    worker.begin_opening(workloads[0])
    variants = [
        own,
        *(log.trials[each].variant for each in (*pick.configs, *(pick.validated or ())) if each in log.trials),
    ]
    if rests_on_agreement(problem, standings.baseline, workloads[0]):  # only other configs can show it wrong
        passed = sorted((log.configs_of(each)[0] for each in standings.ranking()), key=problem.job.space.position)
        others = witnesses(pick.configs[0], passed, problem.backend.traits.checking.launch_options)
        variants += [log.trials[each].variant for each in others]
    builds = [engine.scheduler.spawn(engine.recall(each)) for each in dict.fromkeys(variants)]
    await engine.baseline_on(worker)
    for build in builds:
        candidate = await wait(build)
        timed = [each for each in workloads if each in standings.board.speedups[candidate.variant]]
        timed = [each for each in timed if not log.has_failed(candidate.variant, [each])]
        stage = ValidateStage(problem, engine, worker, candidate)
        try:
            outcome = await stage.run_quickly(timed)
        except BaselineFails as error:
            notice = Notice(Kind.STORED_BASELINE_FAILS, config=error.config.label, detail=error.failure.detail)
            raise StalePick(notice) from None
        if isinstance(outcome, Failure):
            kind = Kind.STORED_PICK_FAILS if candidate.variant == own else Kind.STORED_CONFIG_FAILS
            raise StalePick(Notice(kind, config=candidate.config.label, detail=outcome.detail))
        if outcome.is_blind and not pick.is_blind:
            pick = with_validation(pick, outcome)
        elif candidate.variant == own:  # `check_on` may have sizes that are new
            pick = replace(pick, notices=list(dict.fromkeys([*pick.notices, *outcome.notices])))
    return pick
