"""Linear layers whose weights, and mostly their inputs too, are quantized. Sizes are multiples of the tiles."""

import torch
import triton
import triton.language as tl

from .pair import Pair

TILE, GROUP = 64, 128  # a group is the part of a row that shares one scale


@triton.jit
def _scaled_product(
    A, W, AScale, WScale, Bias, Out,
    N: tl.constexpr, K: tl.constexpr, B: tl.constexpr, G: tl.constexpr, BY_GROUP: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0) * B + tl.arange(0, B), tl.program_id(1) * B + tl.arange(0, B)
    out = tl.zeros((B, B), tl.float32)
    for group in range(K // G - 1 if FAULT == "tail" else K // G):
        inner = group * G + tl.arange(0, G)
        a, w = tl.load(A + rows[:, None] * K + inner[None, :]), tl.load(W + columns[None, :] * K + inner[:, None])
        if a.dtype == tl.int8:
            part = tl.dot(a, w, out_dtype=tl.int32).to(tl.float32)
        else:
            part = tl.dot(a, w, max_num_imprecise_acc=G)
        if BY_GROUP:
            scaled = tl.maximum(group - 1, 0) if FAULT == "late_scale" else group
            part *= tl.load(AScale + rows * (K // G) + scaled)[:, None]
            part *= tl.load(WScale + columns // G * (K // G) + scaled)[None, :]
        out += part
    if not BY_GROUP:
        out *= tl.load(AScale + rows)[:, None] * tl.load(WScale + columns)[None, :]
    if FAULT != "no_bias":
        out += tl.load(Bias + columns).to(tl.float32)[None, :]
    tl.store(Out + rows[:, None] * N + columns[None, :], out)


def fused_scaled(a, w, a_scale, w_scale, bias, fault):
    (m, k), n = a.shape, len(w)
    out, by_group = bias.new_empty((m, n)), a_scale.ndim == 2
    _scaled_product[m // TILE, n // TILE](a, w, a_scale, w_scale, bias, out, n, k, TILE, GROUP, by_group, fault)
    return out


def _sizes(draw):
    return draw.sizes((1024, 4096, 4096), (64, 128, 256))


def _layer(draw, a, w, a_scales, w_scales):
    """The scales bring the inputs and the outputs to about 1."""
    a_scale, w_scale = draw.scales(*a_scales, around=1 / 64), draw.scales(*w_scales, around=w.shape[1] ** -0.5 / 64)
    return {"a": a, "w": w, "a_scale": a_scale, "w_scale": w_scale, "bias": draw.normal(len(w), scale=0.05)}


def fp8_rows(draw):
    m, n, k = _sizes(draw)
    return _layer(draw, draw.fp8(m, k), draw.fp8(n, k), [m], [n])


def fp8_groups(draw):
    m, n, k = _sizes(draw)
    return _layer(draw, draw.fp8(m, k), draw.fp8(n, k), [m, k // GROUP], [n // GROUP, k // GROUP])


def int8_rows(draw):
    m, n, k = _sizes(draw)
    a, w = (draw.integers(-127, 128, rows, k, dtype=torch.int8) for rows in (m, n))
    return _layer(draw, a, w, [m], [n])


def eager_rows(a, w, a_scale, w_scale, bias):
    a, w = (a.float() * a_scale[:, None]).to(bias.dtype), (w.float() * w_scale[:, None]).to(bias.dtype)
    return a @ w.T + bias


def eager_groups(a, w, a_scale, w_scale, bias):
    a = a.float() * a_scale.repeat_interleave(GROUP, 1)
    w = w.float() * w_scale.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
    return (a @ w.T + bias).to(bias.dtype)


@triton.jit
def _int4_product(
    X, Packed, Scales, Out, N: tl.constexpr, K: tl.constexpr, B: tl.constexpr, G: tl.constexpr, FAULT: tl.constexpr
):
    rows, columns = tl.program_id(0) * B + tl.arange(0, B), tl.program_id(1) * B + tl.arange(0, B)
    out = tl.zeros((B, B), tl.float32)
    for group in range(K // G):
        inner = group * G + tl.arange(0, G)
        x = tl.load(X + rows[:, None] * K + inner[None, :])
        packed = tl.load(Packed + columns[None, :] * (K // 2) + inner[:, None] // 2).to(tl.int32)
        w = ((packed >> (inner[:, None] % 2 * 4)) & 15) - (7 if FAULT == "zero_point" else 8)
        scales = tl.load(Scales + columns * (K // G) + group).to(tl.float32)
        out += tl.dot(x, w.to(tl.float32).to(x.dtype)) * scales[None, :]
    tl.store(Out + rows[:, None] * N + columns[None, :], out)


def int4_groups(draw):
    m, n, k = draw.sizes((64, 11008, 4096), (64, 64, 256))
    x, packed = draw.normal(m, k), draw.integers(0, 256, n, k // 2, dtype=torch.uint8)
    return {"x": x, "packed": packed, "scales": draw.scales(n, k // GROUP, around=k**-0.5 / 4).to(x.dtype)}


def eager_int4(x, packed, scales):
    w = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(x.dtype) - 8
    return x @ (w * scales.repeat_interleave(GROUP, 1)).T


def fused_int4(x, packed, scales, fault):
    (m, k), n = x.shape, len(packed)
    out = x.new_empty((m, n))
    _int4_product[m // TILE, n // TILE](x, packed, scales, out, n, k, TILE, GROUP, fault)
    return out


BF16 = torch.bfloat16
PAIRS = [
    Pair("linear_fp8", BF16, fp8_rows, eager_rows, fused_scaled, ("tail", "no_bias", "gain_2")),
    Pair("linear_groups_fp8", BF16, fp8_groups, eager_groups, fused_scaled, ("late_scale", "gain_2", "gain_5")),
    Pair("linear_w8a8", BF16, int8_rows, eager_rows, fused_scaled, ("no_bias", "gain_2", "gain_5")),
    Pair("linear_w4a16", BF16, int4_groups, eager_int4, fused_int4, ("zero_point", "gain_2", "gain_5")),
]
