"""A pytest plugin: the `tuning_audit` and `assert_rewrite` fixtures, and strict output checks for a whole run."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from truetune.core.result import Result
    from truetune.integrations.audit.record import Audit

_AUDIT = pytest.StashKey[tuple["Audit", float]]()
_BUSY_PER_CORE = 4


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("truetune").addoption
    add("--truetune-strict", action="store_true", help="make a config that fails its output check an error")
    add("--truetune-max-regret", type=float, default=1.05, metavar="X", help="the limit of tuning_audit (default 1.05)")
    add("--truetune-busy", action="store_true", help="saturate the CPU during each test that uses tuning_audit")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "tuning_audit(max_regret=1.05, busy=False): settings for that fixture")
    if config.getoption("truetune_strict"):
        environment = pytest.MonkeyPatch()
        environment.setenv("TRUETUNE_STRICT", "1")
        config.add_cleanup(environment.undo)


@pytest.fixture
def tuning_audit(request: pytest.FixtureRequest) -> Iterator["Audit"]:
    """Audit the picks made in a test. It fails if none is made, or if one's regret is over the limit."""
    from truetune.integrations.audit.load import busy_host
    from truetune.integrations.audit.watch import audit

    settings = _settings(request)
    with ExitStack() as stack:
        found = stack.enter_context(audit())
        if find_spec("torch"):
            import torch._inductor.config

            torch.compiler.reset()
            stack.enter_context(torch._inductor.config.patch(force_disable_caches=True))
        if settings["busy"]:
            stack.enter_context(busy_host(_BUSY_PER_CORE))
        request.node.stash[_AUDIT] = found, settings["max_regret"]
        yield found


@pytest.fixture
def assert_rewrite() -> Callable[..., "Result"]:
    """Give a function like `tt.compare` that fails the test if `new` is wrong, or slower than `max_slowdown` allows.

    With `faster=True`, it also fails unless `new` is proved faster.
    """
    from truetune.integrations.compare.api import compare, objection

    def check(old: Any, new: Any, *, faster: bool = False, max_slowdown: float | None = None, **given: Any) -> "Result":
        result = compare(old, new, **given)
        if reason := objection(result, max_slowdown):
            pytest.fail(reason, pytrace=False)
        if faster and result.verdict != "faster":
            pytest.fail(f"new is not faster: it is {result.verdict}.", pytrace=False)
        return result

    return check


def _settings(request: pytest.FixtureRequest) -> dict[str, Any]:
    settings = {name: request.config.getoption(f"truetune_{name}") for name in ("max_regret", "busy")}
    if marker := request.node.get_closest_marker("tuning_audit"):
        if marker.args or marker.kwargs.keys() - settings.keys():
            pytest.fail("the tuning_audit marker takes max_regret= and busy=, and nothing else.", pytrace=False)
        settings |= marker.kwargs
    limit = settings["max_regret"]
    if not (isinstance(limit, int | float) and limit >= 1):
        pytest.fail(f"max_regret is a ratio of 1 or more, such as 1.05, not {limit!r}.", pytrace=False)
    return settings


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    if _AUDIT in item.stash:
        found, limit = item.stash[_AUDIT]
        if not found.picks:
            pytest.fail("no tuner made a pick. An earlier test, or a cache, may have tuned the kernel.", pytrace=False)
        if found.worst_regret > limit:
            pytest.fail(f"a pick's regret is over {limit}.\n{found}", pytrace=False)
