"""`isolate=True`: each config's first launch is made in a worker."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from truetune.backends.triton.isolated import Rehearsal, pack_call
from truetune.backends.triton.request import Request
from truetune.backends.triton.transport import dumps
from truetune.model.backend import Variant
from truetune.model.config import Config
from truetune.model.errors import InputError
from truetune.model.trial import Failure, VariantError
from truetune.workers.process import ProcessWorker


@contextmanager
def vetter(request: Request) -> Iterator[Callable[[Variant, float], Failure | None]]:
    outcomes: dict[Config, Failure | None] = {}

    def vet(variant: Variant, limit_s: float) -> Failure | None:
        if variant.config not in outcomes:
            try:
                outcomes[variant.config] = None
                worker.submit(Rehearsal.launch, dumps(request.configs(variant.config)), limit_s).result()
            except VariantError as error:
                outcomes[variant.config] = error.failure
        return outcomes[variant.config]

    try:
        state = Rehearsal(pack_call(request))
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"isolate=True cannot send this call's grid, hooks or arguments to a worker: {error}."
        ) from None
    with closing(ProcessWorker(state)) as worker:
        yield vet
