"""Tunes the installed vLLM's or SGLang's own fused MoE op, and writes the table where that server looks for it.

    VLLM_TUNED_CONFIG_FOLDER=tables python server.py vllm --experts 8 --n 1792 --hidden 4096 --top-k 2
    SGLANG_MOE_CONFIG_DIR=tables python server.py sglang --dtype fp8_w8a8 --block-shape 128 128

Start the server with the same variable.
"""

import argparse
import functools
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import triton
from layer import DEVICE, PARAMETERS, SPACE, TOKENS, Layer, reference

import truetune as tt

VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
FP8 = "fp8_w8a8"


def run_vllm(config, x, w1, w2, gates, ids, fp8):
    """Without a config, the server takes one from its tables."""
    from vllm.model_executor.layers.fused_moe import fused_experts, override_config
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    with override_config(config):
        return fused_experts(x, w1, w2, gates, ids, quant_config=fp8_w8a8_moe_quant_config(**fp8) if fp8 else None)


def run_sglang(config, x, w1, w2, gates, ids, fp8):
    from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
    from sglang.srt.layers.moe.moe_runner.triton_utils import fused_experts, override_config

    start_sglang()
    settings = MoeRunnerConfig(num_experts=len(w1), num_local_experts=len(w1), inplace=True)
    with override_config(config):  # in place, it needs no process group
        return fused_experts(x.clone(), w1, w2, (gates, ids, None), settings, use_fp8_w8a8=bool(fp8), **fp8)


@functools.cache
def start_sglang():
    from sglang.srt.runtime_context import get_context

    get_context().override_server_args().install()


def table_path(server, layer, block_shape):
    folder = Path(os.environ[VARIABLES[server]])
    dtype = FP8 if layer.weight_dtype != layer.dtype else None
    if server == "vllm":
        from vllm.model_executor.layers.fused_moe import get_config_file_name
    else:
        from sglang.srt.layers.moe.moe_runner.triton_utils import get_config_file_name

        folder /= f"configs/triton_{triton.__version__.replace('.', '_')}"
    return folder / get_config_file_name(layer.experts, layer.n, dtype, block_shape)


def scales(weights, block_shape):
    if not block_shape:
        return torch.ones(len(weights), device=DEVICE)
    return torch.ones(len(weights), *map(triton.cdiv, weights.shape[1:], block_shape), device=DEVICE)


def job_for(server, layer, tokens=TOKENS, block_shape=None, space=SPACE):
    run, is_fp8 = {"vllm": run_vllm, "sglang": run_sglang}[server], layer.weight_dtype != layer.dtype

    def quantization(w1, w2):
        if not is_fp8:
            return {"fp8": {}}
        given = {"w1_scale": scales(w1, block_shape), "w2_scale": scales(w2, block_shape), "block_shape": block_shape}
        return {"fp8": given}

    def fused_moe(x, w1, w2, gates, ids, fp8, **values):
        return run({name: values[name] for name in PARAMETERS}, x, w1, w2, gates, ids, fp8)

    return tt.Job(
        tt.Function(fused_moe, setup=quantization),
        space,
        workloads={"M": tokens},
        each=True,
        arguments=layer.arguments,
        # In 8 bits the server rounds its activations coarsely, so configs are compared with the default instead.
        **{"tolerance": 0.05} if is_fp8 else {"reference": reference},
        needs=layer.needs,
        name=f"{server} {table_path(server, layer, block_shape).stem}",
    )


def parsed():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("server", choices=VARIABLES)
    for name in ("experts", "n", "hidden", "top_k"):
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=getattr(Layer, name))
    parser.add_argument("--dtype", choices=["bfloat16", "float16", FP8], default="bfloat16")
    parser.add_argument("--block-shape", type=int, nargs=2, help=f"of the weights' scales, with {FP8}")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--budget", type=int)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--db", default="truetune.db")
    parser.add_argument("--force", action="store_true", help="replace a table that truetune did not write")
    given = parser.parse_args()
    if not find_spec(given.server):
        parser.error(f"{given.server} is not installed.")
    if not os.environ.get(VARIABLES[given.server]):
        parser.error(f"set {VARIABLES[given.server]} to the folder for the table.")
    if given.block_shape and given.dtype != FP8:
        parser.error(f"--block-shape goes with --dtype {FP8}.")
    return given


def main():
    given = parsed()
    dtype = torch.float16 if given.dtype == "float16" else torch.bfloat16
    weight_dtype = torch.float8_e4m3fn if given.dtype == FP8 else dtype
    layer = Layer(given.experts, given.n, given.hidden, given.top_k, dtype, weight_dtype)
    job = job_for(given.server, layer, given.tokens, given.block_shape)

    def report(now):
        print(f"{now.done} configs in {now.elapsed_s:.0f} s: {now.status:<20}", end="\r", file=sys.stderr)

    result = tt.tune(
        job, budget=given.budget, seed=given.seed, db=given.db, progress=report if sys.stderr.isatty() else None
    )
    for pick in result.picks:
        print(f"{pick.label}: {pick.best and pick.best.label} ({pick.verdict}, {1e6 * (pick.time or 0):.0f} us)")
    print(*(f"warning: {warning}\n" for warning in result.warnings), sep="", end="", file=sys.stderr)
    path = table_path(given.server, layer, given.block_shape)
    export = ["export", given.db, "--job", job.name, "--device", result.device, "--format", "table", "-o", str(path)]
    if given.force:
        export.append("--force")
    if not (status := subprocess.run([sys.executable, "-m", "truetune", *export]).returncode):
        print(f"wrote {path}")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tt.InputError as error:
        sys.exit(f"error: {error}")
