"""How a config of a live call is launched on the checker's arrays."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager

from truetune.backends.triton.compiling import as_candidate_failure
from truetune.backends.triton.request import HookedLaunch, Request
from truetune.capture.access import Access
from truetune.capture.call import Arguments
from truetune.capture.redirect import Redirection
from truetune.core.backend import Runnable
from truetune.core.memory import Region
from truetune.measure.runner import Launcher, Op


class CallLauncher(Launcher):
    """Runs the user's `post_hook` only at `settle`, since it may undo outputs that have yet to be judged.

    The regions in `fixed` take the place of the checker's. `filled` gets the spans that a grid or a hook writes.
    """

    may_fault = False

    def __init__(self, request: Request, access: Access, fixed: Mapping[str, Region], filled: set[str]) -> None:
        self._request, self._fixed, self._filled = request, fixed, filled
        self.stays_in_bounds = not (access.quantizes or access.iterates or access.loaded)
        self.is_timing = False  # then nothing is judged, and the hook runs at once
        self._unsettled: HookedLaunch | None = None
        self._addresses: list[int] | None = None
        self._arguments: Arguments = (), {}  # the call's, on the arrays at those addresses

    def errors(self) -> AbstractContextManager[None]:
        return as_candidate_failure(self._request.device)

    def op(self, runnable: Runnable, arrays: Mapping[str, Region]) -> Op:
        request, arrays = self._request, {**arrays, **self._fixed}
        if self._addresses != (addresses := [each.address for each in arrays.values()]):
            self._addresses, self._arguments = addresses, request.call.on(arrays)
        launch = request.launcher(runnable.config, self._arguments)
        launch.wrap_functions(Redirection(request.call, arrays, self._filled).wrap)
        return functools.partial(self._with_post_hook, launch) if request.post_hook else launch

    def _with_post_hook(self, launch: HookedLaunch) -> None:
        assert self._request.post_hook
        try:
            launch()
        except Exception as error:
            self._request.post_hook(launch.named, exception=error)
            raise
        self._unsettled = launch
        if self.is_timing:
            self.settle()

    def settle(self) -> None:
        launch, self._unsettled = self._unsettled, None
        if launch and self._request.post_hook:
            self._request.post_hook(launch.named, exception=None)
