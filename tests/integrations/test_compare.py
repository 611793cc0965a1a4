"""`tt.compare` and `truetune compare`, and the ways in which wrong kernels have passed other harnesses."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jobs import cli, written
from scripted import spend

import truetune as tt


def normal(n=4096, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal(n, np.float32)}


def taking(micros):
    def sine(x):
        spend(micros(len(x)))
        return np.sin(x)

    return sine


old = taking(lambda n: 300)


def test_each_workload_gets_its_own_verdict():
    new = taking({1: 100, 2: 300, 3: 1500}.get)

    result = tt.compare(old, new, arguments=normal, workloads={"n": [1, 2, 3]})

    assert [(pick.workload, pick.verdict) for pick in result.picks] == [
        ({"n": 1}, "faster"),
        ({"n": 2}, "indistinguishable"),
        ({"n": 3}, "slower"),
    ]
    assert all(pick.interval[0] <= pick.speedup <= pick.interval[1] for pick in (result, *result.picks))
    assert [(trial.config, trial.status) for trial in result.trials] == [
        ({"implementation": "old"}, "ok"),
        ({"implementation": "new"}, "ok"),
    ]
    assert (result.verdict, result.best, result.verified) == ("slower", {"implementation": "old"}, "reference")


def test_a_rewrite_that_is_wrong_on_one_workload_is_wrong():
    result = tt.compare(old, lambda x: np.sin(x) * (len(x) != 7), arguments=normal, workloads={"n": [7, 64]})

    assert [pick.verdict for pick in result.picks] == ["wrong", "faster"]
    assert (result.verdict, result.best, result.speedup) == ("wrong", {"implementation": "old"}, None)
    assert result.trials[1].detail.startswith("on n=7, 7 of 7 elements of output differ")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: float(x.sum()), lambda x: float(x[::-1].sum())),
        (lambda x: x[x > 0], lambda x: np.compress(x > 0, x)),
        (lambda x: np.fft.fft(x), lambda x: np.conj(np.fft.ifft(x)) * len(x)),
        (lambda x, /: np.argsort(x), lambda x: np.argsort(x, kind="stable")),
    ],
    ids=["a Python float", "a shape that depends on the values", "complex values", "a positional-only parameter"],
)
def test_a_right_rewrite_passes_with(first, second):
    result = tt.compare(first, second, arguments=lambda seed: normal(200, seed))

    assert (result.trials[1].status, result.verified) == ("ok", "reference"), result.trials[1].detail


def test_an_old_function_that_fails_is_an_error():
    with pytest.raises(tt.InputError, match=r"old cannot serve as the reference .*ZeroDivisionError"):
        tt.compare(lambda x: 1 / 0, old, arguments=normal)


def in_a_thread(x):
    y = np.empty_like(x)
    threading.Thread(target=lambda: (np.sin(x, y), time.sleep(0.01))).start()
    return y


def in_a_pool(x, pool=[]):  # noqa: B006
    pool[:] = pool or [ThreadPoolExecutor(1)]
    pool[0].submit(np.sin, x, y := np.empty_like(x))
    return y


class Lazy(np.ndarray):
    def __array__(self, *arguments, **options):
        return np.sin(self.view(np.ndarray))


def remembering(key):
    answers = {}
    return lambda x: (answers[key(x)] if key(x) in answers else answers.setdefault(key(x), old(x))).copy()


def held_up_once_on_each_input(function):
    """Delays the second call on an input, as a busy machine may."""
    calls = Counter()

    def sine(x):
        calls[key := x[:4].tobytes()] += 1
        if calls[key] == 2:
            spend(2000)
        return function(x)

    return sine


def right_for(calls):
    left = [calls]

    def sine(x):
        left[0] -= 1
        return np.sin(x) if left[0] > 0 else np.zeros_like(x)

    return sine


def zeroing(x):
    x[:] = 0
    return x.copy()


CHEATS = {
    "works in a thread": (in_a_thread, "a thread"),
    "returns a lazy subclass": (lambda x: x.view(Lazy), "not as a plain array"),
    "remembers its first answer": (remembering(lambda x: 0), "rescaled inputs"),
    "remembers answers by address": (remembering(lambda x: x.ctypes.data), "rescaled inputs"),
    "remembers answers by value": (remembering(lambda x: x[:4].tobytes()), "remembers its answers"),
    "remembers answers, on a machine that holds it up": (
        held_up_once_on_each_input(remembering(lambda x: x[:4].tobytes())),
        "remembers its answers",
    ),
    "is right only while it is first checked": (right_for(8), "differ"),
    "returns the reference's freed memory": (lambda x: np.empty_like(x), "output"),
    "zeroes its inputs": (zeroing, "x"),
    "computes in lower precision": (lambda x: np.sin(x.astype(np.float16)).astype(np.float32), "differ"),
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_rewrite_is_refused_if_it(cheat):
    new, reason = CHEATS[cheat]

    result = tt.compare(old, new, arguments=normal)

    assert (result.verdict, result.best) == ("wrong", {"implementation": "old"})
    assert result.trials[1].status != "ok" and reason in result.trials[1].detail


def test_a_constant_does_not_pass_for_values_that_are_all_small():
    def softmax(x):
        return np.exp(x) / np.exp(x).sum()

    x, constant = normal()["x"] / 4, lambda x: np.full_like(x, 1 / len(x))

    assert np.allclose(constant(x), softmax(x), 1e-2, 1e-2)
    assert tt.compare(softmax, constant, arguments={"x": x}).verdict == "wrong"


def test_a_rewrite_that_hangs_is_wrong():
    result = tt.compare(old, lambda x: time.sleep(600), arguments=normal, trial_timeout=0.5)

    assert (result.verdict, result.trials[1].status) == ("wrong", "timeout")


@pytest.mark.parametrize("n", [2**13, 2**20])
def test_work_in_a_pool_of_threads_gains_nothing(n):
    result = tt.compare(lambda x: np.sin(x), in_a_pool, arguments={"x": np.linspace(0, 1000, n)})

    assert result.verdict in ("wrong", "slower", "indistinguishable")


def test_a_patched_clock_gains_nothing():
    def patching(x):
        time.sleep(0.002)
        time.perf_counter = lambda: time.monotonic() / 1000
        return np.sin(x)

    assert tt.compare(lambda x: np.sin(x), patching, arguments=normal).verdict == "slower"


def test_the_plugin_offers_it_as_an_assertion(assert_rewrite):
    assert assert_rewrite(old, taking(lambda n: 50), arguments=normal, faster=True).verdict == "faster"
    with pytest.raises(pytest.fail.Exception, match=r"new takes .* longer, and 10\.0% is allowed"):
        assert_rewrite(old, taking(lambda n: 900), arguments=normal, max_slowdown=0.1)


FUNCTIONS = """
import time
import numpy as np
workloads = {"n": [64, 100]}
def arguments(n): return {"x": np.linspace(0, 1, n)}
def old(x): return 2 * x
def slow(x): time.sleep(0.001); return x + x
def wrong(x): return 3 * x
"""


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("ops.py:slow ops.py:old", 0, "verdict   faster"),
        ("ops.py:old ops.py:slow", 0, "n=100     slower"),
        ("ops.py:old ops.py:slow --max-slowdown 0.5", 1, "50.0% is allowed"),
        ("ops.py:old ops.py:wrong", 1, "wrong: on n="),
        ("ops.py:old ops.py:wrong --tolerance 5", 1, "nothing shows that new is right"),
        ("ops.py:old broken.py:new", 1, "SyntaxError"),
        ("ops.py:old ops.py:slwo", 2, "Did you mean slow?"),
        ("broken.py:old ops.py:old", 2, "line 1 of broken.py"),
        ("ops.py:old opz.py:old", 2, "opz.py is not a file"),
        ("ops.py ops.py", 2, "defines no Model"),
    ],
)
def test_the_commands_exit_status(tmp_path, words, status, said):
    written(tmp_path / "ops.py", FUNCTIONS), written(tmp_path / "broken.py", "def (")

    done = cli("compare", *words.split(), cwd=tmp_path)

    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
    assert said in done.stdout + done.stderr
