"""How the candidates rank, by the rounds so far."""

from collections.abc import Sequence

from truetune.core.record import Baseline
from truetune.core.trial import Round
from truetune.measure import race
from truetune.stats.samples import center, noise
from truetune.stats.score import Scoreboard, geometric_mean, loses_too_much, score

NEAR_TIE = 0.01  # a config this far behind the best will do, if that makes the shipped ones fewer
_ROUNDS_FOR_NOISE = 16


class Standings:
    """A ranking over all the workloads, or over the one called `only`.

    Variants are the hashes of `Candidate.variant`. Only one that has been entered as passed can be picked.
    """

    def __init__(
        self, baseline: Baseline, board: Scoreboard, max_slowdown: float | None = None, only: str | None = None
    ) -> None:
        self.baseline, self.board, self._max_slowdown = baseline, board, max_slowdown
        self.workloads = baseline.workloads if only is None else [only]
        self.weights = board.weights if only is None else {only: 1.0}
        self.scores: dict[str, float] = {}  # of each variant that may be picked
        self._passed: set[str] = set()
        self._anchors: set[str] = set()  # the variants that others were scored against
        self._best: str | None = None
        self._noise: dict[str, float] = {}
        self._spread: dict[tuple[str, str], float] = {}  # by variant and workload: its time over its fastest sample

    @property
    def best(self) -> str | None:
        if self._best is None and self.scores:
            self._best = max(self.scores, key=self.scores.__getitem__)
        return self._best

    @property
    def max_slowdown(self) -> float | None:
        """The limit in force: none once the baseline that it refers to has failed."""
        return self._max_slowdown if self.baseline.variant in self._passed else None

    def ranking(self) -> list[str]:
        return sorted(self.scores, key=lambda variant: (-self.scores[variant], variant))

    def noise(self, workload: str) -> float:
        return self._noise.get(workload, 0.0)

    def best_seconds(self, workload: str) -> float:
        return self.board.times[self.best or self.baseline.variant][workload]

    def undisturbed_score(self, variant: str, margin: float) -> float:
        """Return the score with the fastest sample in place of each time that lies more than `margin` above it."""
        speedups = {name: self.board.speedups[variant][name] for name in self.weights}
        for workload in speedups:
            if (spread := self._spread.get((variant, workload), 1.0)) > 1 + margin:
                speedups[workload] *= spread
        return score(speedups, self.weights)

    def underrated(self) -> list[str]:
        """Return the variants by their own times, fastest first, if some were scored against an anchor that failed.

        That anchor may have got faster by skipping its work, which makes all that were timed beside it look slow.
        """
        if self._anchors <= self._passed | {self.baseline.variant}:
            return []
        board, base = self.board, self.board.times[self.baseline.variant]
        speedups = {each: {name: base[name] / board.times[each][name] for name in self.weights} for each in self.scores}
        return sorted(speedups, key=lambda each: -score(speedups[each], self.weights))

    def is_hopeless(self, variant: str) -> bool:
        """Return whether the workloads run so far already rule a variant out."""
        slack = 1 + race.margin(max(self._noise.values(), default=0.0), 0, 1)
        if loses_too_much(
            {name: each * slack for name, each in self.board.speedups[variant].items()}, self.max_slowdown
        ):
            return True
        if self.best is None or self.board.best_possible(variant) >= self.scores[self.best]:
            return False
        # A leader whose losses cancel its gains will not be picked, so it rules out no other.
        geometric = geometric_mean(self.board.speedups[self.best], self.weights)
        losses_cancel_gains = geometric <= 1 + NEAR_TIE < self.scores[self.best] / geometric
        return not losses_cancel_gains

    def add(self, rounds: Sequence[Round]) -> list[str]:
        """Take in rounds that the board has, and return the variants that passed earlier and now have new scores."""
        rescored: dict[str, None] = {}
        for index, round in enumerate(rounds):
            self._anchors.add(round.anchor)
            recent = len(rounds) - index <= _ROUNDS_FOR_NOISE + len(self.board.weights)
            if recent and (seen := noise(round.samples.values())) is not None:
                self._noise[round.workload] = 0.7 * self._noise.get(round.workload, seen) + 0.3 * seen
            if round.confirms:
                continue
            for variant, samples in round.samples.items():
                self._spread[variant, round.workload] = center(samples) / center([min(samples)])
                if variant != round.anchor and variant in self._passed:
                    rescored[variant] = None
        for variant in rescored:
            self._rank(variant)
        return list(rescored)

    def enter(self, variant: str, passed: bool) -> None:
        """Record whether a variant has passed, and rank it."""
        if passed:
            self._passed.add(variant)
        else:
            self._passed.discard(variant)
        self._rank(variant)
        if variant == self.baseline.variant and self._max_slowdown is not None:  # the limit has come or gone
            for each in sorted(self._passed):
                self._rank(each)

    def _rank(self, variant: str) -> None:
        speedups, merit = self.board.speedups.get(variant, {}), None
        eligible = variant in self._passed and speedups.keys() >= self.weights.keys()
        if eligible and not loses_too_much(speedups, self.max_slowdown):
            merit = score(speedups, self.weights)
        if merit is None:
            self.scores.pop(variant, None)
        else:
            self.scores[variant] = merit
        if variant == self._best:  # it may have fallen behind, so `best` must search again
            self._best = None
        elif self._best and merit is not None and merit > self.scores[self._best]:
            self._best = variant
