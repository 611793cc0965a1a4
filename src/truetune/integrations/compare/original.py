"""The old side of a comparison, from which each candidate's job is made."""

import copy
from collections.abc import Callable
from typing import Any

from truetune.backends.function.kernel import Function
from truetune.cases.job import Job
from truetune.integrations.compare.weights import with_varied_weights


class Original:
    """`settings` are keywords of `Job`. The jobs of one `Original` share their cases, which are then made once."""

    def __init__(self, old: Callable[..., Any], *, arguments: Any, backward: bool = False, **settings: Any) -> None:
        self._old, self._backward = old, backward
        self._job = Job(self._kernel(old), arguments=with_varied_weights(arguments), **settings)

    def against(self, new: Callable[..., Any], name: str) -> Job:
        job = copy.copy(self._job)
        job.kernel = kernel = self._kernel(new)
        job.name = name or kernel.name
        return job

    def _kernel(self, new: Callable[..., Any]) -> Function:
        return Function({"old": self._old, "new": new}, backward=self._backward)
