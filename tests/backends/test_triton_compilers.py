"""Compiling a call's configs on threads and in forks."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from jobs import written
from ray_nodes import wait_until

from truetune.backends.triton.turns import Turns
from truetune.workers.forks import Forks


@pytest.mark.parametrize("width", [1, 3])
def test_real_builds_run_side_by_side_up_to_the_width(width):
    turns, together, inside, counts = Turns(width), threading.Barrier(width, timeout=10), [], []

    def build(_):
        with turns.take():
            inside.append(0)
            together.wait()  # ends only once `width` builds are in
            counts.append(len(inside))
            together.wait()
            inside.pop()

    with ThreadPoolExecutor(12) as threads:
        list(threads.map(build, range(12)))

    assert counts == [width] * 12


def test_forks_share_the_work_survive_an_error_or_a_death_and_all_end(tmp_path):
    def work(item):
        (tmp_path / f"{item} {os.getpid()}").touch()
        if item == 0:
            os._exit(1)
        1 / (item - 1)

    with closing(Forks(work, 5)) as forks:
        for item in range(10):
            forks.run(item)

    done = dict(map(int, path.name.split()) for path in tmp_path.iterdir())
    assert done.keys() == set(range(10)) - {5}  # the dead one's next turn is left to the caller
    assert len(set(done.values())) == 5 and os.getpid() not in done.values()
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in done.values()), 20)


WITHOUT_A_DEVICE = """
    import json, os
    from concurrent.futures import ThreadPoolExecutor
    from triton_kernels import *
    from triton.backends.compiler import GPUTarget
    from truetune.backends.triton import call, compilers, compiling, request

    triton.runtime.driver.set_active(compiling.AbsentDriver(GPUTarget("cuda", 90, 32)))
    triton.compiler.CompiledKernel._init_handles = lambda self: None
    from_cache, forked, cpu, x = [], [], torch.device("cpu"), torch.ones(64)
    triton.knobs.compilation.listener = lambda cache_hit, **_: from_cache.append(cache_hit)
    os.register_at_fork(after_in_parent=lambda: forked.append(1))

    def compile_all():
        kernel = triton.jit(add.fn)
        given = call.Call(kernel.arg_names, (x, x, x, 64), {"grid": (1,)}, cpu)
        asked = request.Request(kernel, given, cpu, lambda size: triton.Config({"BLOCK": size}), request.Checks())
        kernel.device_caches[0]
        pool = compilers.Compilers(asked, 4)
        with ThreadPoolExecutor(8) as threads:
            loads = [threads.submit(pool.load, size, lambda each: each.name) for size in (64, 32, 128, 256)]
        pool.close()
        outcomes = [type(each.exception()).__name__ if each.exception() else each.result() for each in loads]
        print(json.dumps([outcomes, from_cache, len(forked)]))
        from_cache.clear()

    compile_all()
    compile_all()
"""


@pytest.mark.parametrize("fork", [1, 0])
def test_one_fork_fills_tritons_cache_and_the_caller_still_gets_each_error(tmp_path, fork):
    pytest.importorskip("torch"), pytest.importorskip("triton")
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "TRUETUNE_FORK": str(fork)}
    settings["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    script = written(tmp_path / "compile.py", WITHOUT_A_DEVICE)

    done = subprocess.run([sys.executable, script], env=os.environ | settings, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    (outcomes, from_cache, forked), (again, from_cache_again, _) = map(json.loads, done.stdout.splitlines())
    assert outcomes == again == ["add", "CompileTimeAssertionFailure", "add", "add"]
    assert (from_cache, forked, from_cache_again) == ([bool(fork)] * 3, fork, [True] * 3)
