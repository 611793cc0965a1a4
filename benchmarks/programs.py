"""`capture`, `tune` and `run` on programs that others wrote. Needs a GPU.

    PROGRAMS_CODE=FOLDER python benchmarks/programs.py [six] [shapes] [ten] [liger] [fla] [cost]

FOLDER has the files of SGLang 1.0.1 that `jobs/sglang_calls.py` imports, and the wheels of liger-kernel and fla-core.
`shapes` and `cost` use the picks of `six`, which stay in `PROGRAMS_WORK` if that is set. `PROGRAMS_SECONDS` is the time
limit of each tuning.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from harness.commands import BENCHMARKS, caches_in, run_parts

SHARDS = 13
# Each call's maker, its arguments, its kernel, and the gain that a rough trial of nearby settings showed.
SIX = [
    ("decode", (1, 8192), "_fwd_grouped_kernel_stage1", 2.96),
    ("decode", (32, 2048), "_fwd_grouped_kernel_stage1", 1.26),
    ("extend", (4, 1024, 2048), "_fwd_kernel", 1.34),
    ("int8_product", (16, 7168, 4096), "_w8a8_block_int8_matmul", 1.21),
    ("state_update", (64,), "_selective_scan_update_kernel", 1.12),
    ("prefill", (4, 2048), "_fwd_kernel", 1.06),
]
TEN = [
    ("swiglu", (4096, 6144), "", None),
    ("softcap", (256, 128000), "", None),
    ("gating", (16384, 64), "", None),
    ("interleaved_rope", (65536, 128), "", None),
    ("embedding", (8192, 32000, 4096), "", None),
    ("chunked_scan", (4096, 64), "", None),
]
CALLS = {"SIX": SIX, "TEN": TEN}  # the six calls of TEN launch ten kernels
HEADS = (32, 8), (64, 8), (40, 8), (16, 8)
# Some are of a kind that was captured, and the rest are not.
OTHERS = [
    *(("decode", (n, tokens, *heads)) for heads in HEADS for n, tokens in ((1, 8000), (32, 1999), (32, 1100), (5, 77))),
    *(("extend", (*sizes, *heads)) for heads in HEADS for sizes in ((4, 1000, 1900), (4, 1024, 1025), (3, 130, 17))),
    *(("int8_product", (m, n, k)) for m in (16, 9, 100) for n, k in ((7168, 4096), (5120, 4096), (1000, 384))),
    *(
        ("state_update", (n, heads, width))
        for n, heads, width in ((64, 64, 64), (64, 48, 64), (37, 64, 64), (64, 64, 40))
    ),
    *(("prefill", (n, tokens, heads)) for heads in (16, 12, 32) for n, tokens in ((4, 2000), (4, 1921), (2, 300))),
]


# The programs, each run in a process of its own


def made(calls):
    import torch
    from jobs import sglang_calls

    torch.manual_seed(0)
    return [getattr(sglang_calls, name)(*sizes) for name, sizes, *_ in calls]


def step_seconds(step, first, later):
    """Return the median wall time of a step after the first ones."""
    import torch

    times = []
    for _ in range(first + later):
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return median(times[first:])


def calls_program(name):
    calls = made(CALLS[name])
    return {"step": step_seconds(lambda: [call() for call in calls], 10, 200)}


def profile_program(name):
    """Return, for each call, each kernel's duration with a cold L2 by torch's profiler: as written, and with picks."""
    import torch

    import truetune as tt
    from truetune.integrations.audit.profiler import device_activity

    flush, calls = torch.empty(128 << 20, dtype=torch.uint8, device="cuda"), made(CALLS[name])
    found = [defaultdict(list) for _ in calls]
    for applied in nullcontext, tt.apply:
        with applied():
            for call, by_kernel in zip(calls, found, strict=True):
                call()
                spans = defaultdict(list)
                for kernel, seconds in device_activity(
                    flush.device, lambda c=call: [(flush.zero_(), c()) for _ in range(30)]
                ):
                    spans[kernel].append(seconds)
                for kernel in (each for each in spans if each.isidentifier()):
                    by_kernel[kernel].append(median(spans[kernel]))
    return {"calls": found}


def shapes_program(shard):
    """Return each call's worst difference between its outputs as written and with the picks, over its largest value."""
    import truetune as tt

    share = -(-len(OTHERS) // SHARDS)
    calls = made(chosen := OTHERS[int(shard) * share :][:share])
    own = [call().float().clone() for call in calls]
    for call in calls:
        call().fill_(float("nan"))
    with tt.apply():
        errors = [((call().float() - e).abs().max() / e.abs().max()).item() for call, e in zip(calls, own, strict=True)]
    return {"errors": list(zip(chosen, errors, strict=True))}


def model_program(name):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "vocab_size": 32000}
    if name == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
        config = transformers.LlamaConfig(**sizes, num_attention_heads=16, use_cache=False)
    else:
        config = transformers.Qwen3NextConfig(**sizes, mlp_only_layers=[0, 1, 2, 3], use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train(name == "liger")
        tokens, losses = torch.randint(32000, (4, 2048)), []

    def step():
        with torch.set_grad_enabled(model.training):
            losses.append(model(tokens, labels=tokens).loss)
        if model.training:
            model.zero_grad()
            losses[-1].backward()
        losses[-1] = losses[-1].detach()

    return {"step": step_seconds(step, 10, 80), "loss": losses[-1].item()}


def launches_program():
    """Return the host's seconds for a call of a kind with a pick, of one without, and of an untuned kernel."""
    import torch

    import truetune as tt

    calls = made([("int8_product", (16, 7168, 4096)), ("int8_product", (3, 256, 256)), ("swiglu", (8, 256))])

    def seconds(call):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(100):
            call()
        return (time.perf_counter() - started) / 100

    own = [min(seconds(call) for _ in range(30)) for call in calls]
    with tt.apply():
        return {"own": own, "applied": [min(seconds(call) for _ in range(30)) for call in calls]}


# The parts


def folder_for(name):
    os.environ["PROGRAMS_WORK"] = os.getenv("PROGRAMS_WORK") or tempfile.mkdtemp(prefix="truetune-benchmark-")
    folder = Path(os.environ["PROGRAMS_WORK"], name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def started(folder, *arguments, under=(), quiet=False):
    """Run one of the programs above, and return its answer. `under` is a command of truetune's."""
    code = Path(os.environ["PROGRAMS_CODE"]).absolute()
    paths = [*filter(None, [os.getenv("PYTHONPATH")]), str(folder.parent / "site")]
    variables = caches_in(folder) | {"PROGRAMS_CODE": str(code), "PYTHONPATH": os.pathsep.join(paths)}
    program = [sys.executable, BENCHMARKS / "programs.py", "--program", *arguments] if arguments else []
    command = [sys.executable, "-m", "truetune", *under, *program] if under else program
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=folder, env=variables, capture_output=True, text=True)
    said = [each for each in done.stderr.splitlines() if each and not re.match(r"\S+: \d+/\d+", each)]
    if done.returncode or not quiet:
        print(*said[-40:], *([] if arguments else [done.stdout]), sep="\n", flush=True)
    answer = json.loads(done.stdout.splitlines()[-1]) if arguments else {}
    return answer | {"wall": time.perf_counter() - start, "said": done.stdout + done.stderr}


def captured_and_tuned(folder, *program, seconds):
    captured = started(folder, *program, under=["capture", "--"])
    tuned = started(folder, under=["tune", "captured", "--time-limit", os.getenv("PROGRAMS_SECONDS", seconds)])
    print(f"capture {captured['wall']:.0f} s + tune {tuned['wall']:.0f} s = {captured['wall'] + tuned['wall']:.0f} s")
    return captured, tuned


def gains(name, seconds):
    captured_and_tuned(folder := folder_for(name), "calls", name, seconds=seconds)
    profiles = started(folder, "profile", name)["calls"]
    for (maker, sizes, wanted, known), kernels in zip(CALLS[name], profiles, strict=True):
        for kernel, (own, picked) in ((k, v) for k, v in kernels.items() if len(v) == 2 and wanted in ("", k)):
            target = f", {own / picked / known - 1:+.1%} against {known}" if known else ""
            print(f"{maker}{sizes} {kernel}: {own * 1e6:.1f} us, then {picked * 1e6:.1f}: {own / picked:.3f}x{target}")


def six():
    gains("SIX", seconds=85)


def shapes():
    folder = folder_for("SIX")
    with ThreadPoolExecutor(SHARDS) as pool:
        answers = list(pool.map(lambda shard: started(folder, "shapes", shard, quiet=True), range(SHARDS)))
    errors = [each for answer in answers for each in answer["errors"]]
    served = sum(int(re.search(r"truetune: (\d+) of", each["said"])[1]) for each in answers)
    wrong = [(call, error) for call, error in errors if not error <= 2**-7]  # one step of bfloat16
    print(f"{len(errors)} shapes, {served} launches with a pick; worst difference {max(e for _, e in errors):.2g}")
    print(f"wrong: {wrong or 'none'}")


def ten():
    gains("TEN", seconds=85)


def model(name, seconds):
    folder = folder_for(name)
    for wheel in Path(os.environ["PROGRAMS_CODE"]).glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(folder.parent / "site")
    captured, tuned = captured_and_tuned(folder, "model", name, seconds=seconds)
    plain, picked = started(folder, "model", name), started(folder, "model", name, under=["run", "--"])
    promise = re.search(r"should save ([\d.]+)%", tuned["said"])  # there is none if no pick is faster
    predicted, found = float(promise[1]) if promise else 0.0, 1 - picked["step"] / plain["step"]
    print(
        f"step {plain['step'] * 1e3:.2f} ms, then {picked['step'] * 1e3:.2f}: {found:.1%} saved, {predicted}% predicted"
    )
    print(f"loss {plain['loss']:.6f}, then {picked['loss']:.6f}; under capture {captured['step'] / plain['step']:.2f}x")


def liger():
    model("liger", seconds=30)


def fla():
    model("fla", seconds=45)


def cost():
    folder = folder_for("SIX")
    plain, again = (
        started(folder, "calls", "SIX"),
        started(folder, "calls", "SIX", under=["capture", "-o", "again", "--"]),
    )
    print(f"a step: {plain['step'] * 1e3:.2f} ms, and {again['step'] / plain['step']:.2f} times that under capture")
    found = started(folder, "launches")
    for what, own, applied in zip(("a pick", "another kind", "no picks"), found["own"], found["applied"], strict=True):
        print(f"a launch with {what}: {own * 1e6:.1f} us as written, {(applied - own) * 1e6:+.1f} under run")
    started(folder, "calls", "SIX", under=["run", "--measure", "--"])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--program"]:
        print(json.dumps(globals()[f"{sys.argv[2]}_program"](*sys.argv[3:])))
    else:
        run_parts([six, shapes, ten, liger, fla, cost])
