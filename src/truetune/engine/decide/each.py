"""The end of a run in which each workload gets its pick."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from truetune.core.record import Pick
from truetune.engine.decide.final import Final
from truetune.engine.decide.select import concluded
from truetune.engine.decide.validator import Validator
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.engine.session.tasks import wait
from truetune.engine.sizes.between import NEAR_TIE
from truetune.ship.cover import fewest

_Confirmed = tuple[Pick, Candidate]


class EachStage:
    """Runs on a worker that has its baseline. All timing comes first, as validation starts other processes."""

    def __init__(self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._workloads = log.standings.workloads
        self._finals = {each: Final(problem, engine, log, worker, log.standings_on([each])) for each in self._workloads}
        self._overall = Final(problem, engine, log, worker, log.standings)
        self._validator = Validator(problem, engine, log, worker)
        self._picks: dict[str, _Confirmed] = {}
        self._for_all: _Confirmed | None = None

    async def run(self) -> Pick:
        """Decide. Whenever a config fails, decide again wherever it was chosen."""
        while True:
            setbacks = self._log.setbacks
            await self._confirm_each()
            await self._confirm_overall()
            await self._validate()
            if self._log.setbacks == setbacks:
                await self._validator.finish()
            if self._log.setbacks == setbacks:
                return self._pick()

    async def _confirm_each(self) -> None:
        log = self._log
        self._picks = {k: each for k, each in self._picks.items() if not log.has_failed(each[1].variant, [k])}
        while pending := [each for each, final in self._finals.items() if each not in self._picks and final.ranking()]:
            contenders = dict.fromkeys(variant for each in pending for variant in self._finals[each].contenders())
            for recall in [self._engine.scheduler.spawn(self._engine.recall(each)) for each in contenders]:
                await wait(recall)  # so that no build runs beside the timing
            raced = {each: await self._near_ties(each) for each in pending}
            ties = {label: each for label, each in raced.items() if each}
            settled = [{candidate.variant: 0.0} for _, candidate in self._picks.values()]
            for label, variant in zip(ties, fewest([*ties.values(), *settled]), strict=False):
                chosen = None if log.has_failed(variant, [label]) else await self._engine.recall(variant)
                if chosen and (confirmed := await self._finals[label].confirmed(chosen)):
                    self._picks[label] = confirmed

    async def _near_ties(self, label: str) -> Mapping[str, float]:
        """Return the variants that would do. Their losses follow space order, so that noise seldom decides."""
        final, standings = self._finals[label], self._log.standings_on([label])
        if not final.ranking() or not (close := await final.race()):
            return {}
        resolution, scores, top = self._problem.backend.traits.sampling.resolution, standings.scores, close[0].variant
        slack = max(resolution and max(resolution, NEAR_TIE), standings.baseline.tick / final.seconds(top))
        near = sorted((each for each in final.ranking() if scores[each] * (1 + slack) >= scores[top]), key=final.place)
        return {variant: place / len(near) for place, variant in enumerate(near)}

    async def _confirm_overall(self) -> None:
        if self._for_all and self._log.has_failed(self._for_all[1].variant, self._workloads):
            self._for_all = None
        if len(self._workloads) == 1:
            self._for_all = self._picks.get(self._workloads[0])
        while not self._for_all and (ranking := self._overall.ranking()):
            self._for_all = await self._overall.confirmed(await self._engine.recall(ranking[0]))

    async def _validate(self) -> None:
        served: dict[str, list[str]] = defaultdict(list)
        for label in (each for each in self._workloads if each in self._picks):
            served[self._picks[label][1].variant].append(label)
        for labels in served.values():
            candidate = self._picks[labels[0]][1]
            while left := self._sound(candidate, labels):
                if await self._validator.passes(candidate, left, on_all=True):
                    break
        for label, (_, candidate) in self._picks.items():
            if not self._sound(candidate, [label]):
                await self._finals[label].pass_over_failures(self._validator)
        for candidate in self._engine.sound([self._for_all[1] if self._for_all else None], self._workloads):
            if not await self._validator.passes(candidate, self._workloads):
                await self._overall.pass_over_failures(self._validator)

    def _sound(self, candidate: Candidate, labels: Sequence[str]) -> list[str]:
        return [each for each in labels if not self._log.has_failed(candidate.variant, [each])]

    def _pick(self) -> Pick:
        validator, validates = self._validator, self._problem.backend.traits.checking.validates
        sound = [variant for variant in validator.found if not self._log.has_failed(variant)]
        each = dict.fromkeys(self._problem.workloads, Pick(None, "none"))
        for label, (pick, _) in self._picks.items():
            passed = [v for v in sound if label in validator.workloads[v] and not self._log.has_failed(v, [label])]
            each[label] = replace(pick, validated=self._overall.configs(passed) if validates else None)
        pick = self._for_all[0] if self._for_all else Pick(None, "none")
        chosen = [*self._picks.values(), *filter(None, [self._for_all])]
        if chosen:
            found = validator.joint(dict.fromkeys(candidate.variant for _, candidate in chosen))
            pick = concluded(pick, found, self._problem, self._log)
        return replace(pick, each=each, validated=self._overall.configs(sound) if validates else None)
