"""What a verdict on a torch softmax costs, on the GPU if there is one. Usage: verdict.py [MIB ...]

The sizes are by default 16, 256 and 2048. `truetune compare` is set beside a plain harness: five seeds of `allclose`,
then `do_bench`, in a fresh process. A later `tt.compare` is set beside the floor: a fork of a process that has imported
torch opens the GPU, checks 10 cases and makes 64 launches.
"""

import argparse
import json
import os
import sys
import time
import traceback
from importlib import import_module
from statistics import median

from harness.commands import JOBS, caches_in, scratch, stages_of, timed
from harness.memory import peaks_on_the_host

PAIR = JOBS / "softmax_pair.py"
REPEATS = 3  # of the floor and of the later comparison; the median counts


def load_pair():
    sys.path.insert(0, str(PAIR.parent))
    return import_module(PAIR.stem)


def check(pair, seeds):
    """Return the last input."""
    for seed in range(seeds):
        x = pair.arguments(seed)["x"]
        if not pair.old(x).allclose(pair.new(x), rtol=1e-4, atol=1e-8):
            raise RuntimeError(f"the two softmaxes differ on seed {seed}")
    return x


def bench(function, x):
    if x.is_cuda:
        from triton.testing import do_bench

        return do_bench(lambda: function(x), return_mode="median") / 1e3
    return median(seconds_of(lambda: function(x))[0] for _ in range(9))


def seconds_of(action):
    start = time.perf_counter()
    value = action()
    return time.perf_counter() - start, value


def plain():
    pair = load_pair()
    x = check(pair, 5)
    return {"old": bench(pair.old, x), "new": bench(pair.new, x)}


def floor(pair):
    if not (fork := os.fork()):
        try:
            x = check(pair, 10)
            for _ in range(32):
                pair.old(x)
                y = pair.new(x)
            y[0, 0].item()  # waits for the device
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if os.waitpid(fork, 0)[1]:
        raise RuntimeError("the floor's process failed")


def later():
    """The floor comes first, since this process can no longer fork once it has opened the GPU."""
    pair = load_pair()
    floors = [seconds_of(lambda: floor(pair))[0] for _ in range(REPEATS)]

    import truetune as tt
    from truetune.workers import warm

    def compared():
        wall, result = seconds_of(lambda: tt.compare(pair.old, pair.new, arguments=pair.arguments))
        servers = [each.process.pid for each in warm._current.values() if each.preloads]
        return result.to_dict() | {"wall": wall, "servers": servers}

    first, *others = (compared() for _ in range(1 + REPEATS))
    return {"floor": median(floors), "first": first, "later": others}


def times_of(*results):
    if wrong := [each for each in results if each["verdict"] == "wrong"]:
        raise RuntimeError(f"the verdict is wrong: {wrong[0]['trials'][-1]['detail']}")
    keys = {"old": "default_times", "new": "times"}
    return {side: median(sum(each[key].values()) for each in results) for side, key in keys.items()}


def report(size, folder):
    def run(*command):
        with peaks_on_the_host() as peaks:
            found = timed(command, folder, caches_in(folder) | {"SOFTMAX_MIB": str(size)})
        return found | {"memory": f"{peaks['taken'] / 2**30:.2f} GiB taken, {peaks['resident'] / 2**30:.2f} resident"}

    # This goes first, so that both of the others find the libraries' files and truetune's own kernels in the caches.
    calls = run(__file__, "--part", "later")
    harness = run(__file__, "--part", "plain")
    command = run("-m", "truetune", "compare", f"{PAIR}:old", f"{PAIR}:new", "--json")
    middle = sorted(calls["later"], key=lambda each: each["wall"])[REPEATS // 2]

    print(f"{size} MiB on {command['device']}")
    print(f"  plain harness     {harness['wall']:6.2f} s; {harness['memory']}")
    print(f"  truetune compare  {command['wall']:6.2f} s; {command['memory']}; {stages_of(command)}")
    print(f"  ratio             {command['wall'] / harness['wall']:6.2f} (target 1.3 at most)")
    print(f"  floor             {calls['floor']:6.2f} s")
    print(f"  first tt.compare  {calls['first']['wall']:6.2f} s")
    print(f"  later tt.compare  {middle['wall']:6.2f} s; {stages_of(middle)}")
    print(f"  ratio             {middle['wall'] / calls['floor']:6.2f} (target 2.5 at most)")
    if not middle["servers"]:
        print("  the server could not fork after its imports, so each worker made them")
    elif middle["servers"] != calls["first"]["servers"]:
        print("  the server was replaced between the calls")
    fresh, others = times_of(command), {"later": times_of(*calls["later"]), "plain": harness}
    for side, seconds in fresh.items():
        ratios = ", ".join(f"{name} {times[side] / seconds:.3f}" for name, times in others.items())
        print(f"  {side} takes {seconds * 1e6:,.1f} us by the command; over that: {ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[16, 256, 2048], metavar="MIB")
    parser.add_argument("--part", choices=["plain", "later"], help=argparse.SUPPRESS)
    given = parser.parse_args()
    if min(given.sizes) < 1:
        parser.error("a size must be 1 MiB or more")
    if given.part:
        print(json.dumps(plain() if given.part == "plain" else later()))
        return
    with scratch() as folder:
        for size in given.sizes:
            report(size, folder)


if __name__ == "__main__":
    main()
