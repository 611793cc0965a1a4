"""Tunes the installed vLLM's or SGLang's own fused MoE op, and prints the command that starts it with the new table.

    python server.py vllm --experts 8 --n 1792 --hidden 4096 --top-k 2
    python server.py sglang --dtype fp8_w8a8 --block-shape 128 128

The baseline is what the server would run today. An entry changes only where another is proved faster.
"""

import argparse
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import torch
from layer import FP8, PARAMETERS, TOKENS, Layer, reference
from servers import SERVERS

import truetune as tt


def space_for(server):
    layer, parameters = server.layer, PARAMETERS | dict(server.further_parameters)
    if layer.block_shape:  # SGLang takes one scale for a whole tile, and vLLM cuts a larger tile down to the block
        parameters["BLOCK_SIZE_K"] = [k for k in PARAMETERS["BLOCK_SIZE_K"] if k <= min(layer.block_shape)] or [32]
    rows = f"M * {layer.top_k} // {layer.experts}"  # that an expert gets, on average
    where = [
        "BLOCK_SIZE_M * BLOCK_SIZE_N <= 128 * 32 * num_warps",  # more sums for each thread spill, and compile slowly
        f"BLOCK_SIZE_M <= max(64, 4 * ({rows}))",  # a taller tile is mostly padding
        f"BLOCK_SIZE_M >= min(64, {rows} // 4)",  # a flatter one reads the weights many times over
    ]
    return tt.Space(parameters, where=where)


def job_for(server, entries, tokens):
    """`entries` are today's, by number of tokens."""
    layer, space = server.layer, space_for(server)
    names = list(space.parameters)

    def today(M, x, w1, w2, gates, ids, w1_scale=None, w2_scale=None):
        entry = entries[min(entries, key=lambda size: abs(size - M))]
        return server.run(entry, x, w1, w2, gates, ids, w1_scale, w2_scale)

    def tuned(x, w1, w2, gates, ids, w1_scale=None, w2_scale=None, **values):
        entry = server.entry_of({name: values[name] for name in names})
        return server.run(entry, x, w1, w2, gates, ids, w1_scale, w2_scale)

    checks = {"reference": reference}
    if layer.is_fp8:  # its tolerance is absolute, so an empty range leaves out the cases with larger inputs
        checks = {"reference": layer.fp8_reference, "tolerance": layer.fp8_tolerance, "ranges": (0, 0)}
    return tt.Job(
        tt.Function({"today": today, "tuned": tuned}),
        space,
        workloads={"M": tokens},
        each=True,
        arguments=layer.arguments,
        **checks,
        needs=layer.needs,
        name=f"{type(server).__name__.lower()} {server.paths()[0].stem}",
    )


def changes(result, db):
    """Return the configs that replace today's, by size. Each serves the sizes around it too, so it must pass there."""
    export = ["export", db, "--job", result.job, "--device", result.device, "--format", "table"]
    done = subprocess.run([sys.executable, "-m", "truetune", *export], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr.strip())
    fit, found = json.loads(done.stdout), {}
    for pick in result.picks:
        size, config = pick.workload["M"], fit[str(pick.workload["M"])]
        if pick.verdict == "default_failed":
            said = "changed, since today's config fails"
        elif pick.verdict == "faster" and config == dict(pick.best):
            said = f"{pick.speedup:.3f}x as fast as today's {1e6 * pick.default_time:.0f} us"
        else:
            why = (
                "a faster config is not fit for the sizes around"
                if pick.verdict == "faster"
                else "none is proved faster"
            )
            print(f"{pick.label}: kept, since {why}")
            continue
        found[size] = {name: value for name, value in config.items() if name != "implementation"}
        print(f"{pick.label}: {said}, with {' '.join(f'{name}={value}' for name, value in found[size].items())}")
    return found


def write_tables(paths, entries):
    """A table that was there stays beside the new one, with a number after its name."""
    for index, path in enumerate(paths):
        table = {str(size): entries[size][index] for size in sorted(entries)}
        if path.exists() and json.loads(path.read_text()) == table:
            continue
        if path.exists():
            backups = (Path(f"{path}.{number}") for number in itertools.count(1))
            shutil.copy2(path, next(each for each in backups if not each.exists()))
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(".draft")).write_text(json.dumps(table, indent=4) + "\n")
        draft.replace(path)
        print(f"wrote {path}")


def parsed():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", choices=SERVERS)
    parser.add_argument("--model", default="MODEL", help="for the command that is printed")
    parser.add_argument("--folder", help="for the tables (default: the server's variable for that, or moe-tables)")
    for name in ("experts", "n", "hidden", "top_k"):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=getattr(Layer, name))
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "fp8_w8a8"], default="bfloat16")
    scales = parser.add_mutually_exclusive_group()
    scales.add_argument("--block-shape", type=int, nargs=2, choices=[32, 64, 128, 256], help="of the fp8 scales")
    scales.add_argument("--per-channel", action="store_true", help="fp8 weights have a scale for each row")
    parser.add_argument("--tokens", type=int, nargs="+", help=f"default: those of today's table, up to {TOKENS[-1]}")
    parser.add_argument("--time-limit", type=float, default=40, help="in seconds; 0 searches until it stops gaining")
    parser.add_argument("--budget", type=int)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--db", default="truetune.db")
    given = parser.parse_args()
    if not find_spec(given.server):
        parser.error(f"{given.server} is not installed.")
    if (given.block_shape or given.per_channel) and given.dtype != "fp8_w8a8":
        parser.error("--block-shape and --per-channel go with --dtype fp8_w8a8.")
    return given


def server_for(given):
    dtype = torch.float16 if given.dtype == "float16" else torch.bfloat16
    types = dtype, FP8 if given.dtype == "fp8_w8a8" else dtype
    scales = given.block_shape and tuple(given.block_shape), given.per_channel
    server = SERVERS[given.server](Layer(given.experts, given.n, given.hidden, given.top_k, *types, *scales))
    os.environ[server.variable] = os.path.abspath(given.folder or os.environ.get(server.variable) or "moe-tables")
    server.keep_shipped_tables()
    return server


def main():
    server = server_for(given := parsed())
    sizes = sorted(set(server.sizes_today())) or TOKENS  # without a table, the server has a rule of thumb
    tokens = given.tokens or [each for each in sizes if each <= TOKENS[-1]] or sizes[:1]
    today = {size: server.entry_today(size) for size in sorted({*sizes, *tokens})}

    def report(now):
        print(f"{now.done} configs in {now.elapsed_s:.0f} s: {now.status:<20}", end="\r", file=sys.stderr)

    limits = {"time_limit": given.time_limit or None, "budget": given.budget, "seed": given.seed}
    progress = report if sys.stderr.isatty() else None
    result = tt.tune(job_for(server, today, tokens), db=given.db, progress=progress, **limits)
    for warning in result.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if changed := {size: server.entry_of(config) for size, config in changes(result, given.db).items()}:
        write_tables(server.paths(), {size: today[size] for size in sizes} | changed)
    statuses = ", ".join(f"{count} {name}" for name, count in Counter(each.status for each in result.trials).items())
    print(f"{len(changed)} of {len(tokens)} entries changed. Configs: {statuses}. Start the server with:")
    start = server.command.format(model=shlex.quote(given.model))
    print(f"    {server.variable}={shlex.quote(str(server.folder))} {start}")


if __name__ == "__main__":
    try:
        main()
    except tt.InputError as error:
        sys.exit(f"error: {error}")
