"""The flags that all tuning commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

DEFAULT_STORE = Path("truetune.db")

Devices = Annotated[str | None, Option(metavar="0,1|all", help="The GPUs to use. [default: the first]")]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Use every device of the Ray cluster at HOST:PORT; local starts one.")
]
TrialTimeout = Annotated[float | None, Option(metavar="SECONDS", help="For one launch. [default: 30]")]
Explain = Annotated[bool, Option("--explain", help="Show each launch, and how much is left to gain.")]
Json = Annotated[bool, Option("--json", help="Print one line of JSON for each job, and nothing else.")]


@dataclasses.dataclass(frozen=True)
class Flags:
    budget: Annotated[int | None, Option(metavar="N", help="The most distinct configs to try.")] = None
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="For each job.")] = None
    trial_timeout: TrialTimeout = None
    strategy: Annotated[str, Option(metavar="NAME", help="auto, exhaustive, random, evolution or model.")] = "auto"
    seed: Annotated[int | None, Option(metavar="N", help="Makes the search's choices repeat.")] = None
    db: Annotated[Path | None, Option(metavar="FILE", help="The store. tune and suite default to truetune.db.")] = None
    jobs: Annotated[int | None, Option(metavar="N", help="Builds at a time. [default: one for each core]")] = None
    devices: Devices = None
    ray: Ray = None
    max_slowdown: Annotated[
        float | None, Option(metavar="SHARE", help="Bar a pick this much slower on any workload, such as 0.05.")
    ] = None
    objective: Annotated[str, Option(metavar="time|energy", help="What the pick has least of.")] = "time"
    each: Annotated[bool, Option("--each", help="Find a pick for each workload, from one search.")] = False
    explain: Explain = False
    retry_failed: Annotated[bool, Option("--retry-failed", help="Try the stored failures again.")] = False
    json: Json = False


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each shared flag in place of a command's `flags` parameter."""
    shared = inspect.signature(Flags).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "flags"]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        flags = Flags(**{name: arguments.pop(name) for name in shared})
        command(flags=flags, **arguments)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
