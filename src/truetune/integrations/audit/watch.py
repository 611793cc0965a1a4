"""`tt.audit`: how good were the picks that tuners made?"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from truetune.integrations.audit.record import Audit, is_auditing, recording


@contextmanager
def audit() -> Iterator[Audit]:
    """Record every pick that Inductor, `triton.autotune` or truetune makes, and time its candidates a second way.

    A pick that Inductor or Triton takes from a cache is not made, and so not recorded.
    """
    from truetune.integrations.audit.jobs import watch_jobs

    with ExitStack() as watching:
        outermost = not is_auditing()  # an inner audit hears of picks through the outer one's patches
        found = watching.enter_context(recording())
        if outermost:
            watching.enter_context(watch_jobs())
        if outermost and find_spec("torch") and find_spec("triton"):
            from truetune.integrations.audit.autotuners import watch_triton
            from truetune.integrations.inductor.patches import patch_timing

            watching.enter_context(watch_triton())
            watching.enter_context(patch_timing("audit", "Inductor's picks are not audited"))
        yield found
