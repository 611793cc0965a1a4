"""What verdicts cost in a loop, for a Triton attention kernel. Usage: loops.py PART ... [--device cpu] [--count N]

watch, mcp   seconds from a save or a call to the verdict, for six versions. They are judged three times: with an empty
             cache, and then with their compiled code in it, after a pause and after none.
many         one command for 48 candidates, of which a quarter are wrong, crash or hang. No kernel is in the cache.
plain        a fresh process for each of those (five seeds of `allclose`, then `do_bench`), estimated from eight.
growth       memory, processes and files of one `truetune mcp`, over 500 verdicts on a small function.

With `--device cpu`, the kernel is tiny and runs in Triton's interpreter. That only shows that this script works.
"""

import argparse
import itertools
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import mean, median

from harness.commands import caches_in, scratch
from harness.memory import descendants

TRUETUNE = [sys.executable, "-m", "truetune"]
LIMIT_S, STARTING_S = 2, 3  # of one call. truetune gives a first call the second on top, and so does the plain harness
PAUSE_S = 1.5  # an author or an agent thinks for far longer

PROBLEM = """
import torch

def arguments(seed):
    torch.manual_seed(seed)
    return {{name: torch.randn({shape}, dtype=torch.{dtype}, device="{device}") for name in "qkv"}}

def old(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)
"""
KERNEL = """
import os
import torch
import triton
import triton.language as tl

@triton.jit
def attention(out, q, k, v, T, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    head = tl.program_id(1).to(tl.int64) * T * D
    rows = head + (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + rows)
    top, total = tl.full([BM], float("-inf"), tl.float32), tl.zeros([BM], tl.float32)
    sums = tl.zeros([BM, D], tl.float32)
    for start in tl.range(0, {length}, BN):
        keys = head + (start + tl.arange(0, BN))[:, None] * D + tl.arange(0, D)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + keys))) * scale
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * decay + tl.sum(weights, 1)
        sums = sums * decay[:, None] + tl.dot(weights.to(queries.dtype), tl.load(v + keys))
        top = higher
    # in the kernel
    tl.store(out + rows, (sums / total[:, None]).to(queries.dtype))

def new(q, k, v):
    out, (batch, heads, T, D) = torch.empty_like(q), q.shape
    grid = T // {BM}, batch * heads
    attention[grid](out, q, k, v, T, D**-0.5, D, {BM}, {BN}, num_warps={warps}, num_stages={stages})
    return out
"""
INSIDE = "# in the kernel"
SPIN = "while tl.load(q, volatile=True).to(tl.float32) < {}: tl.store(out + rows, queries)"
FAULTS = {  # by kind: what is replaced in the kernel's file, and by what
    "wrong": [
        ("D**-0.5", "1 / D"),
        ("sums * decay[:, None]", "sums"),
        (INSIDE, "sums = sums * 1.1"),
        ("tl.load(v + keys)", "tl.load(k + keys)"),
    ],
    "crashes": [
        (INSIDE, "rows = rows + 2**40"),
        ("    return out", "    os.abort()"),
        ("tl.load(v + keys)", "tl.load(v + keys + 2**40)"),
        (INSIDE, "sums = tl.dot(sums, total)"),
    ],
    "hangs": [(INSIDE, SPIN.format(f"1e{power}")) for power in range(30, 34)],
}
SMALL = {
    "cpu": "import numpy as lib\ndef arguments(seed): return {'x': lib.random.default_rng(seed).normal(size=256)}\n",
    "cuda": "import torch as lib\ndef arguments(seed): return {'x': lib.randn(2**20, device='cuda')}\n",
}


def problem(device):
    shape, dtype = ("2, 16, 2048, 64", "float16") if device == "cuda" else ("1, 1, 32, 16", "float32")
    return PROBLEM.format(shape=shape, dtype=dtype, device=device)


def right_kernels(device):
    """Return 36 sources, no two of which compile alike on a GPU."""
    blocks = (32, 64, 128) if device == "cuda" else (16, 16, 16)
    length = "T" if device == "cuda" else 32  # the interpreter cannot loop up to an argument with every NumPy
    settings = itertools.product((2, 3), (4, 8), blocks, blocks)
    return [
        KERNEL.format(BM=rows, BN=keys, warps=warps, stages=stages, length=length)
        for stages, warps, rows, keys in settings
    ]


def candidates(device):
    """Return 48 pairs of a kind and a source. Every fourth has a fault."""
    right, found = right_kernels(device), []
    faults = [(kind, each[turn]) for turn in range(4) for kind, each in FAULTS.items()]
    for index, (kind, (text, replacement)) in enumerate(faults):
        sound = right[3 * index : 3 * index + 3]
        found += [*(("right", each) for each in sound), (kind, sound[0].replace(text, replacement))]
    return found


@contextmanager
def workplace(device):
    """Give a folder that holds the problem, and variables that put every cache there."""
    with scratch() as name:
        (folder := Path(name)).joinpath("tmp").mkdir()
        (folder / "problem.py").write_text(problem(device))
        variables = caches_in(folder) | {"TMPDIR": str(folder / "tmp")}
        yield folder, variables | ({"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"} if device == "cpu" else {})


def rounds(given):
    """Yield a round's name, its pause and a source, for each verdict to be timed."""
    versions = right_kernels(given.device)[::6][: given.count or 6]
    for name, pause_s in ("compiling", 0), ("compiled, after a pause", PAUSE_S), ("compiled, at once", 0):
        yield from ((name, pause_s, f"{source}# {name}\n") for source in versions)


def report_latencies(title, found):
    """`found` holds a round's name, the seconds and the result, for each verdict."""
    print(f"{title} (target: a median of 1.5 s at most, without compiling)")
    for name, group in itertools.groupby(found, key=lambda each: each[0]):
        _, seconds, results = zip(*group, strict=True)
        verdicts = dict(Counter(each["verdict"] for each in results))
        print(f"  {name:24} median {median(seconds):.2f} s of {' '.join(f'{e:.2f}' for e in seconds)}; {verdicts}")
        if stages := results[-1].get("seconds"):
            print(f"  {'':24} the last: {', '.join(f'{stage} {each:.2f}' for stage, each in stages.items())}")
    for result in (each for *_, each in found if each["verdict"] in ("wrong", "error", "unverified")):
        print(f"  NOT PASSED: {detail_of(result)}")


def detail_of(result):
    return result["trials"][-1]["detail"] if isinstance(result.get("trials"), list) else json.dumps(result)


def watch(given):
    with workplace(given.device) as (folder, variables):
        (new := folder / "new.py").write_text(right_kernels(given.device)[1])
        command = [*TRUETUNE, "compare", "problem.py:old", "new.py:new", "--watch", "--json"]
        with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE) as process:
            try:
                found, start = [], time.perf_counter()
                result = json.loads(process.stdout.readline())
                found.append(("start", time.perf_counter() - start, result))
                for name, pause_s, source in rounds(given):
                    time.sleep(pause_s)
                    start = time.perf_counter()
                    new.write_text(source)
                    result = json.loads(process.stdout.readline())
                    found.append((name, time.perf_counter() - start, result))
            finally:
                process.send_signal(signal.SIGINT)
    report_latencies(f"--watch on {result.get('device')}", found)


def as_an_agent(folder, variables, work):
    """Run `work(compare)`, where awaiting `compare()` judges new.py through the SDK's client."""
    import anyio
    from mcp import Client, StdioServerParameters

    async def main():
        server = StdioServerParameters(command=TRUETUNE[0], args=[*TRUETUNE[1:], "mcp"], cwd=folder, env=variables)
        async with Client(server) as client:

            async def compare():
                answer = await client.call_tool("compare", {"old": "problem.py:old", "new": "new.py:new"})
                return answer.structured_content or {"verdict": "error", "why": answer.content[0].text}

            await work(compare)

    anyio.run(main)


def mcp(given):
    import anyio

    found = []
    with workplace(given.device) as (folder, variables):

        async def work(compare):
            for name, pause_s, source in [("start", 0, right_kernels(given.device)[1]), *rounds(given)]:
                await anyio.sleep(pause_s)
                (folder / "new.py").write_text(source)
                start = time.perf_counter()
                result = await compare()
                found.append((name, time.perf_counter() - start, result))

        as_an_agent(folder, variables, work)
    report_latencies("mcp, with the explanation", found)
    print(f"  the last answer: {json.dumps(found[-1][2])}")


def is_judged_rightly(kind, result):
    status = result["trials"][-1]["status"] if "trials" in result else "error"
    if kind == "right":
        return status == "ok" and result["verified"] == "reference"
    return result["verdict"] == "wrong" and (status == "timeout") == (kind == "hangs")


def many(given):
    chosen = candidates(given.device)[: given.count]
    with workplace(given.device) as (folder, variables):
        for index, (_, source) in enumerate(chosen):
            (folder / f"new{index}.py").write_text(source)

        def compare(*news):
            command = [*TRUETUNE, "compare", "problem.py:old", *news, "--json", "--trial-timeout", str(LIMIT_S)]
            command += ["--jobs", str(given.jobs)] if given.jobs else []
            with subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.PIPE) as process:
                start = time.perf_counter()
                lines = [(time.perf_counter() - start, json.loads(line)) for line in process.stdout]
            return time.perf_counter() - start, lines

        compare("problem.py:old")  # fills the caches with what is no candidate's: libraries and truetune's own kernels
        wall_s, lines = compare(*(f"new{index}.py:new" for index in range(len(chosen))))
    pairs = [(kind, result) for (kind, _), (_, result) in zip(chosen, lines, strict=True)]
    mistakes = [(kind, result) for kind, result in pairs if not is_judged_rightly(kind, result)]
    print(f"many: {len(chosen)} candidates in {wall_s:.1f} s, of which {len(mistakes)} were judged wrongly")
    print(f"  printed at {' '.join(f'{seconds:.0f}' for seconds, _ in lines)} s")
    stages = [result["seconds"] for kind, result in pairs if kind == "right" and "seconds" in result]
    medians = (f"{stage} {median(each.get(stage, 0) for each in stages):.2f}" for stage in stages[0])
    print(f"  a right one's median seconds, with its waits: {', '.join(medians)}")
    print(f"  warnings: {dict(Counter(each for _, result in pairs for each in result.get('warnings', ())))}")
    for kind, result in mistakes:
        print(f"  {result['new']} is {kind}, but was judged {result['verdict']}: {detail_of(result)}")
    return wall_s


def plain_harness():
    """Judge new.py in the working folder. The exit status says whether it passed."""
    import torch

    task, new = runpy.run_path("problem.py"), runpy.run_path("new.py")["new"]
    for seed in range(5):
        inputs = task["arguments"](seed)
        right = task["old"](**inputs)
        signal.alarm(LIMIT_S + STARTING_S)
        if not torch.allclose(new(**inputs), right, rtol=1e-2, atol=1e-2):
            sys.exit(1)
    signal.alarm(0)
    for function in (task["old"], new):
        if right.is_cuda:
            from triton.testing import do_bench

            do_bench(lambda function=function: function(**inputs))
        else:
            function(**inputs)


def plain(given):
    chosen, seconds = candidates(given.device)[: given.count], defaultdict(list)
    right = [each for each in chosen if each[0] == "right"]
    faulty = {kind: (kind, source) for kind, source in reversed(chosen) if kind != "right"}
    with workplace(given.device) as (folder, variables):
        subprocess.run([sys.executable, "-c", "import torch, triton"], check=True)  # so that their files are in memory
        for kind, source in (*right[::7][:5], *faulty.values()):
            (folder / "new.py").write_text(source)
            start = time.perf_counter()
            done = subprocess.run([sys.executable, __file__, "one"], cwd=folder, env=variables, capture_output=True)
            seconds[kind].append(time.perf_counter() - start)
            if bool(done.returncode) == (kind == "right"):
                print(f"  the plain harness misjudges one that is {kind}: {done.stderr.decode()[-300:]}")
    estimate_s = sum(median(seconds[kind]) for kind, _ in chosen)
    each = "; ".join(f"{kind} {' '.join(f'{e:.1f}' for e in own)}" for kind, own in seconds.items())
    print(f"plain: about {estimate_s:.0f} s for {len(chosen)} candidates, from these seconds: {each}")
    return estimate_s


def held_by_descendants(folder):
    """Return what the processes below this one hold. Memory that forks share counts once."""
    processes = descendants()
    held = Counter(processes=len(processes), files=sum(1 for _ in folder.rglob("*")))
    for each in processes:
        with suppress(OSError):  # it has just ended
            sizes = re.findall(r"(?m)^Pss:\s*(\d+)", (each / "smaps").read_text())
            held.update(MiB=sum(map(int, sizes)) / 1024)
            held.update(descriptors=len(os.listdir(each / "fd")), threads=len(os.listdir(each / "task")))
    return held


def growth(given):
    import anyio

    count, verdicts, seconds = given.count or 500, Counter(), []
    endings = ["return lib.sin(x + 0 * {})", "return lib.sin(x) + {}", "return lib.sin(x - 0 * {})", "os.abort()"]
    with workplace(given.device) as (folder, variables):
        (folder / "problem.py").write_text(f"{SMALL[given.device]}def old(x): return lib.sin(x)\n")

        async def work(compare):
            for done in range(1, count + 1):
                ending = endings[done % len(endings)].format(done)
                (folder / "new.py").write_text(f"import os\nfrom problem import lib\ndef new(x): {ending}\n")
                start = time.perf_counter()
                verdicts["wrong" if (await compare())["verdict"] in ("wrong", "error") else "right"] += 1
                seconds.append(time.perf_counter() - start)
                if done % max(1, count // 5) == 0 or done == count // 25:
                    await anyio.sleep(2)  # until the next verdict's workers have started
                    held = ", ".join(f"{value:.0f} {name}" for name, value in held_by_descendants(folder).items())
                    print(f"  after {done:3}: {held}; {mean(seconds[-20:]):.2f} s a verdict", flush=True)

        print("growth")
        as_an_agent(folder, variables, work)
    print(f"  {dict(verdicts)}, where half are right")


def main():
    parts = {each.__name__: each for each in (watch, mcp, many, plain, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=[*parts, "one"], metavar="PART")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--count", type=int, help="fewer versions, candidates or verdicts")
    parser.add_argument("--jobs", type=int, help="for many: candidates at a time")
    given = parser.parse_args()
    if given.parts == ["one"]:
        plain_harness()
        return
    seconds = {name: parts[name](given) for name in given.parts}
    if seconds.keys() >= {"many", "plain"}:
        print(f"many takes {seconds['plain'] / seconds['many']:.1f} times less than plain (target: 8 or more)")


if __name__ == "__main__":
    main()
