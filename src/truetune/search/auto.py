"""The default strategy: try every config if that is affordable, else let the model choose."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from truetune.core.config import Config
from truetune.core.units import counted, duration, figure
from truetune.search.exhaustive import Exhaustive
from truetune.search.strategy import SearchContext

if TYPE_CHECKING:
    from truetune.search.model import ModelSearch

_MARGIN = 0.8  # the share of a time limit that an exhaustive search may expect to need when it starts
_GAIN = 1.01  # less than this is no progress
_PATIENCE, _PATIENCE_PER_PARAMETER = 120, 12  # trials without progress
_PATIENCE_FOR_EACH = 48  # fewer with `each`, where one trial gives a time for every workload

# With no budget or time limit, every config is tried:
_FEW = 2 * _PATIENCE  # at any cost up to this size, as the model would try over half of it
_AFFORDABLE_S = 300.0  # if its untried configs take no longer than this
_SMALL = 500  # up to this size, while no cost is known


class Auto:
    """Chooses between exhaustive and model-guided search, and chooses again as the cost of a trial becomes known."""

    def __init__(self, context: SearchContext) -> None:
        self._context, self._size = context, context.space.size
        self._exhaustive = Exhaustive(context)
        self._model: ModelSearch | None = None
        self._scores: dict[Config, float | None] = {}
        self._speedups: dict[Config, Mapping[str, float]] = {}  # where each workload gets its pick
        self._usage: dict[Config, Mapping[str, float]] = {}
        self._asked: set[Config] = set()
        self._tries_all = False  # whether the search is exhaustive
        self._unlimited = context.budget is None and context.time_limit is None
        self._cost: float | None = None  # the seconds per trial that the last choice used
        self._guided_from = 0  # how many trials had ended when an exhaustive search was last given up
        self._choose()

    @property
    def adaptive(self) -> bool:
        """Whether scores may change what is asked for. True also while the search may still switch to the model."""
        guessed = self._unlimited and self._cost is None and (self._size or 0) > _FEW
        return not self._tries_all or guessed or self._context.time_limit is not None

    @property
    def status(self) -> str:
        if self._tries_all:
            return "exhaustive"
        return self._model.status if self._model else "model"

    @property
    def reason(self) -> str:
        context, size = self._context, self._size
        configs = "too many configs to count" if size is None else counted(size, "config")
        if context.budget is not None and (context.time_limit is None or size is None or size > context.budget):
            limit = f"the budget of {context.budget:,}"
        elif context.time_limit is not None:
            limit = f"the time limit of {figure(context.time_limit)} s at the measured cost of a trial"
        else:
            limit = ""
        if size is not None and self._cost is not None:
            configs += f", an estimated {duration(size * self._cost)} at the measured {duration(self._cost)} a trial"
            limit = f"{_AFFORDABLE_S / 60:g} minutes for the untried ones"
        if self._tries_all or len(self._scores) == size:
            fits = f"within {limit}" if limit else "few enough to try all"
            return f"exhaustive: the space has {configs}, {fits}"
        warm = ", starting from related trials" if self._context.hints else ""
        exceeds = f"beyond {limit}" if limit else "too many to try"
        why = f"model-guided search{warm}: the space has {configs}, {exceeds}"
        if idle := self._stalled_for():
            gained = "little on any workload" if context.each else f"under {_GAIN - 1:.0%}"
            why += f"; stopped as the last {idle:,} trials gained {gained} (set a budget to go on)"
        return why

    def ask(self, count: int) -> list[Config]:
        self._choose()
        if not self._tries_all and self._stalled_for():
            return []
        strategy = self._exhaustive if self._tries_all else self._started_model()
        while offered := strategy.ask(count):
            if new := [config for config in offered if config not in self._asked]:  # by the other strategy
                self._asked.update(new)
                return new
        return []

    def tell(self, config: Config, score: float | None) -> None:
        self._scores[config] = score
        self._exhaustive.tell(config, score)
        if self._model:
            self._tell_model(config)

    def tell_each(self, config: Config, speedups: Mapping[str, float]) -> None:
        self._speedups[config] = speedups
        self.tell(config, max(speedups.values(), default=None))

    def _tell_model(self, config: Config) -> None:
        model: Any = self._model
        if self._context.each:
            model.tell_each(config, self._speedups[config])
        else:
            model.tell(config, self._scores[config])

    def observe(self, config: Config, usage: Mapping[str, float]) -> None:
        self._usage[config] = usage
        if self._model:
            self._model.observe(config, usage)

    def _choose(self) -> None:
        """Decide whether to try every config, by the limits and the cost of a trial so far."""
        context, size, tried_all = self._context, self._size, self._tries_all
        if size is None or (context.budget is not None and size > context.budget):
            self._tries_all = False
        elif context.time_limit is not None:
            if (capacity := context.capacity()) is not None:
                self._tries_all = size <= capacity * (1 if tried_all or capacity == context.budget else _MARGIN)
        elif context.budget is not None or size <= _FEW:
            self._tries_all = True
        elif context.each:
            self._tries_all = False
        elif (cost := context.trial_cost()) is None:
            self._tries_all = size <= _SMALL
        else:
            self._cost = cost
            self._tries_all = (size - len(self._scores)) * cost <= _AFFORDABLE_S * (1 if tried_all else _MARGIN)
        if tried_all and not self._tries_all:
            self._guided_from = len(self._scores)

    def _started_model(self) -> "ModelSearch":
        if self._model is None:
            from truetune.search.shapes import guided  # an exhaustive search never pays for NumPy or SciPy

            self._model = guided(self._context)
            for config, usage in self._usage.items():
                self._model.observe(config, usage)
            for config in self._scores:
                self._tell_model(config)
        return self._model

    def _stalled_for(self) -> int:
        """Return the number of trials since the last progress if it is enough to stop the search, else 0.

        The search waits for at least half as many trials as it took to reach the best score. It counts trials and not
        time, so a rerun stops at once. Trials from an abandoned exhaustive search do not count as waiting.
        """
        if not self._unlimited:
            return 0
        scores = [score or 0.0 for score in self._scores.values()]
        best = max(scores, default=0.0)
        varied = sum(len(values) > 1 for values in self._context.space.parameters.values())
        if self._context.each and best and not self._tries_all:
            model: Any = self._started_model()
            reached = model.reached()
            patience = max(_PATIENCE_FOR_EACH, _PATIENCE_PER_PARAMETER * varied // 2, reached // 3)
        else:
            reached = next((place + 1 for place, score in enumerate(scores) if score * _GAIN >= best), 0)
            patience = max(_PATIENCE, _PATIENCE_PER_PARAMETER * varied, reached // 2) if best else _SMALL
        idle = len(scores) - max(reached, self._guided_from)
        return idle if idle >= patience else 0
