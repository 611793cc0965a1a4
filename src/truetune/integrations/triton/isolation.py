"""`isolate=True`: each config's first launch is made in a worker."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from truetune.backends.triton.isolated import Rehearsal, pack_call
from truetune.backends.triton.pace import Pace
from truetune.backends.triton.request import Request
from truetune.core.backend import Runnable
from truetune.core.config import Config
from truetune.core.errors import InputError
from truetune.core.imports import FRAMEWORKS
from truetune.core.trial import CandidateError, Failure
from truetune.workers.code_pickling import dumps
from truetune.workers.process import ProcessWorker
from truetune.workers.server import Launch


@contextmanager
def vetter(request: Request, pace: Pace) -> Iterator[Callable[[Runnable, float], Failure | None]]:
    outcomes: dict[Config, Failure | None] = {}

    def vet(variant: Runnable, limit_s: float) -> Failure | None:
        if variant.config not in outcomes:
            given = request.configs(variant.config)
            grid = request.grids[id(given)] if request.grids else None
            try:
                outcomes[variant.config] = None
                with pace.aside():
                    worker.submit(Rehearsal.launch, dumps(given), grid, limit_s).result()
            except CandidateError as error:
                outcomes[variant.config] = error.failure
        return outcomes[variant.config]

    try:
        state = Rehearsal(pack_call(request))
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"isolate=True cannot send this call's grid, hooks or arguments to a worker: {error}."
        ) from None
    with closing(ProcessWorker(state, launch=Launch(FRAMEWORKS))) as worker:
        yield vet
