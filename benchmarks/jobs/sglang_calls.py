"""Calls of SGLang 1.0.1's kernels, from its own files. Each maker returns a function that gives the output.

The files are not in this project: `PROGRAMS_CODE` names a folder with those that are imported below. The few modules
that would bring in the whole server have stand-ins.
"""

import os
import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HALF = torch.float16 if os.environ.get("TRITON_INTERPRET") == "1" else torch.bfloat16


def _stand_in(name, **members):
    vars(sys.modules.setdefault(name, ModuleType(name))).update(members)


def _ops(module):
    if "sglang" not in sys.modules:
        sys.path.append(os.environ["PROGRAMS_CODE"])
        never = dict.fromkeys(["is_hip", "is_gfx95_supported", "is_gfx1250_supported"], lambda: False)
        device = {"get_device_name": lambda: "GPU", "get_device_core_count": lambda index: 132, "is_cuda": lambda: True}
        _stand_in("sglang.srt.utils", **never, **device)
        _stand_in("sglang.srt.environ", envs=None)
        _stand_in("sglang.kernels.jit.utils", is_arch_support_pdl=lambda: ON_GPU)
        _stand_in("sglang.kernels.ops.attention.fla.utils", autotune_cache_kwargs={"cache_results": True})
        arch = import_module("sglang.kernels.arch")._DEVICE_ARCH = import_module("sglang.kernels.arch._cuda").CudaArch()
        if not ON_GPU:
            arch.props = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    return import_module(f"sglang.kernels.ops.{module}")


def normal(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE).to(dtype)


def starts(requests, length):
    return torch.arange(requests + 1, device=DEVICE, dtype=torch.int32) * length


def each_has(requests, value):
    return torch.full((requests,), value, device=DEVICE, dtype=torch.int32)


def decode(requests, tokens, heads=32, groups=8, width=128, splits=8):
    q, (k, v) = normal(requests, heads, width), (normal(requests * tokens, groups, width) for _ in "kv")
    slots, out = torch.randperm(requests * tokens, device=DEVICE), torch.empty_like(q)
    parts = torch.zeros(requests, heads, splits, width, device=DEVICE)
    rest = starts(requests, tokens), slots, parts, parts[..., 0].clone(), each_has(requests, splits), splits
    launch = _ops("attention.decode_attention").decode_attention_fwd_grouped
    return lambda: launch(q, k, v, out, *rest, width**-0.5, 1.0) or out


def extend(requests, new, old, heads=32, groups=8, width=128):
    q, (k, v) = normal(requests * new, heads, width), (normal(requests * new, groups, width) for _ in "kv")
    cache, out = [normal(requests * old, groups, width) for _ in "kv"], torch.empty_like(q)
    places = starts(requests, new), starts(requests, old), torch.randperm(requests * old, device=DEVICE)
    launch = _ops("attention.extend_attention").extend_attention_fwd
    return lambda: launch(q, k, v, out, *cache, *places, None, True, None, new, 1.0, 1.0) or out


def int8_product(m, n, k):
    a, b = (torch.randint(-127, 128, (rows, k), device=DEVICE, dtype=torch.int8) for rows in (m, n))
    scales = [torch.rand(rows, -(-k // 128), device=DEVICE) / 1e3 for rows in (m, -(-n // 128))]
    launch = _ops("gemm.int8_kernel").w8a8_block_int8_matmul
    return lambda: launch(a, b, *scales, [128, 128], HALF)


def state_update(batch, heads=64, width=64, size=128):
    state, x, (b, c) = normal(batch, heads, width, size), normal(batch, heads, width), normal(2, batch, 1, size)
    dt, a = (
        normal(batch, heads, 1).expand(-1, -1, width),
        (-torch.rand(heads, 1, 1, device=DEVICE)).expand(-1, width, size),
    )
    skip, bias = (normal(heads, 1).expand(-1, width) for _ in range(2))
    launch, first, out = _ops("mamba.triton_ops.mamba_ssm").selective_state_update, state.clone(), torch.empty_like(x)

    def call():
        launch(state.copy_(first), x, dt, a, b, c, skip, dt_bias=bias, dt_softplus=True, out=out)
        return out

    return call


def prefill(requests, tokens, heads=16, width=128):
    q, k, v, out = (normal(requests * tokens, heads, width) for _ in range(4))
    places = starts(requests, tokens)[:-1], each_has(requests, tokens)
    launch = _ops("attention.prefill_attention").context_attention_fwd
    return lambda: launch(q, k, v, out, *places, tokens) or out


def swiglu(rows, width):
    x, launch = normal(rows, 2 * width), _ops("activation.minimax_m3_swiglu").swiglu_oai_split
    return lambda: launch(x, 1.702, 1.0, 7.0)


def softcap(rows, words):
    logits, out = normal(2, rows, words // 2), torch.empty(rows, words, device=DEVICE)
    return lambda: _ops("activation.softcap").gathered_softcap_logits(logits, 30.0, out)


def gating(rows, heads):
    given = normal(heads, dtype=torch.float32), normal(rows, heads), normal(rows, heads), normal(heads)
    return lambda: _ops("attention.linear.fused_gdn_gating").fused_gdn_gating(*given)[0]


def interleaved_rope(rows, width):
    x = normal(3, rows, width)
    return lambda: _ops("attention.mrope").apply_interleaved_rope_triton(x, [24, 20, 20])


def embedding(rows, words, width):
    ids, table = torch.randint(words, (rows,), device=DEVICE), normal(words, width)
    launch = _ops("embeddings.vocab_parallel_embedding").vocab_parallel_embedding
    return lambda: launch(ids, table, 0, words, 0, words, words)


def chunked_scan(tokens, heads, width=64, size=128, chunk=128):
    """Mamba-2's five kernels, which have tuners."""
    x, dt, a = normal(1, tokens, heads, width), normal(1, tokens, heads) - 3, -torch.rand(heads, device=DEVICE)
    (b, c), out = (normal(1, tokens, 1, size) / 4 for _ in "bc"), torch.empty_like(x)
    launch = _ops("mamba.triton_ops.ssd_combined").mamba_chunk_scan_combined
    return lambda: launch(x, dt, a, b, c, chunk, dt_softplus=True, out=out) or out
