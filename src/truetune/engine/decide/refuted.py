"""What follows once the reference has shown the baseline wrong on a derived case."""

from truetune.core.record import Pick
from truetune.engine.decide.validate import ValidateStage, naming_the_check, while_time_lasts
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem


def fail_refuted_baseline(engine: Engine, log: TrialLog) -> None:
    """Fail the baseline's config wherever it was shown wrong, so that it is neither reported as right nor shipped."""
    for base in filter(None, (worker.baseline for worker in engine.workers)):
        for (workload, extra), fault in base.refuted.items():
            if trial := log.baseline_trial(workload):
                log.fail_on(trial.variant, workload, naming_the_check(extra, fault.failure))


async def refute_again(problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker, stored: Pick) -> None:
    """Find the cases on which an earlier run showed the baseline wrong, so that no new config passes by matching it.

    The store says only that the baseline failed. But the stored pick was right on those cases, and so differs on them.
    """
    for workload, has_time in while_time_lasts(log.standings.baseline.workloads):
        trial, best = log.baseline_trial(workload), stored.each.get(workload, stored).best
        if trial and log.has_failed(trial.variant, [workload]) and best is not None and (has_time or stored.each):
            await engine.baseline_on(worker)
            pick = await engine.recall(log.trials[best].variant)
            await ValidateStage(problem, engine, worker, pick).test_the_baseline(workload)
