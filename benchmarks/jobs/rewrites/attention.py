"""Attention for training and for decoding, and the softmax and rotation that go with it."""

from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .pair import Pair

WINDOW = 48


@triton.jit
def _tile(start, rows, N: tl.constexpr, D: tl.constexpr):
    """Return the addresses of some rows of this program's head, and their mask."""
    return start + (tl.program_id(1) * N + rows[:, None]) * D + tl.arange(0, D)[None, :], rows[:, None] < N


@triton.jit
def _load_tile(start, rows, N: tl.constexpr, D: tl.constexpr):
    addresses, mask = _tile(start, rows, N, D)
    return tl.load(addresses, mask, other=0.0)


@triton.jit
def _store_tile(start, rows, values, N: tl.constexpr, D: tl.constexpr):
    addresses, mask = _tile(start, rows, N, D)
    tl.store(addresses, values, mask)


@triton.jit
def _scores(q, k, rows, columns, scale, N: tl.constexpr, SPAN: tl.constexpr, FAULT: tl.constexpr):
    """A query sees the SPAN keys that end at its own, or all keys if SPAN is 0."""
    behind = rows[:, None] - columns[None, :]
    seen = (rows[:, None] < N) & (columns[None, :] < N)
    if FAULT == "tail":
        seen &= columns[None, :] < N // 32 * 32
    if SPAN > 0:
        seen &= behind >= (-1 if FAULT == "sees_next" else 0)
        seen &= behind < (SPAN + 1 if FAULT == "wide_window" else SPAN)
    return tl.where(seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, -float("inf"))


@triton.jit
def _attend(
    Q, K, V, Out, Lse, scale, N: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr
):
    rows = tl.program_id(0) * B + tl.arange(0, B)
    q = _load_tile(Q, rows, N, D)
    top, total, out = tl.full((B,), -1e30, tl.float32), tl.zeros((B,), tl.float32), tl.zeros((B, D), tl.float32)
    for start in range(0, N, B):
        columns = start + tl.arange(0, B)
        scores = _scores(q, _load_tile(K, columns, N, D), rows, columns, scale, N, SPAN, FAULT)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * kept + tl.sum(weights, 1)
        out = out * kept[:, None] + tl.dot(weights.to(q.dtype), _load_tile(V, columns, N, D), input_precision="ieee")
        top = new_top
    total = tl.where(rows < N, total, 1.0)
    _store_tile(Out, rows, out / total[:, None], N, D)
    tl.store(Lse + tl.program_id(1) * N + rows, top + tl.log(total), rows < N)


@triton.jit
def _score_gradients(scores, v, dout, Lse, Delta, rows, N: tl.constexpr, FAULT: tl.constexpr):
    """Return the softmax of a tile of scores, and the gradient of those scores."""
    weights = tl.exp(scores - tl.load(Lse + tl.program_id(1) * N + rows, rows < N, other=0.0)[:, None])
    dweights = tl.dot(dout, tl.trans(v), input_precision="ieee")
    if FAULT != "backward_no_delta":
        dweights -= tl.load(Delta + tl.program_id(1) * N + rows, rows < N, other=0.0)[:, None]
    return weights, weights * dweights


@triton.jit
def _attend_backward(
    Q, K, V, Dout, Lse, Delta, Dq, Dk, Dv, scale,
    N: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    """Each program owns one block of positions: first as keys, then as queries."""
    own = tl.program_id(0) * B + tl.arange(0, B)
    k, v = _load_tile(K, own, N, D), _load_tile(V, own, N, D)
    dk, dv = tl.zeros((B, D), tl.float32), tl.zeros((B, D), tl.float32)
    for start in range(0, N, B):
        rows = start + tl.arange(0, B)
        q, dout = _load_tile(Q, rows, N, D), _load_tile(Dout, rows, N, D)
        scores = _scores(q, k, rows, own, scale, N, SPAN, FAULT)
        weights, dscores = _score_gradients(scores, v, dout, Lse, Delta, rows, N, FAULT)
        dv += tl.dot(tl.trans(weights.to(q.dtype)), dout, input_precision="ieee")
        dk += tl.dot(tl.trans(dscores.to(q.dtype)), q, input_precision="ieee")
    _store_tile(Dk, own, dk * scale, N, D)
    _store_tile(Dv, own, dv, N, D)

    q, dout, dq = _load_tile(Q, own, N, D), _load_tile(Dout, own, N, D), tl.zeros((B, D), tl.float32)
    for start in range(0, N, B):
        columns = start + tl.arange(0, B)
        k, v = _load_tile(K, columns, N, D), _load_tile(V, columns, N, D)
        scores = _scores(q, k, own, columns, scale, N, SPAN, FAULT)
        weights, dscores = _score_gradients(scores, v, dout, Lse, Delta, own, N, FAULT)
        dq += tl.dot(dscores.to(q.dtype), k, input_precision="ieee")
    _store_tile(Dq, own, dq * scale, N, D)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, span, fault):
        batch, heads, n, d = q.shape
        block = 32 if q.dtype == torch.float32 else 64
        ctx.grid, ctx.settings = (triton.cdiv(n, block), batch * heads), (d**-0.5, n, d, span, block, fault)
        out, lse = torch.empty_like(q), q.new_empty((batch, heads, n), dtype=torch.float32)
        _attend[ctx.grid](q, k, v, out, lse, *ctx.settings, num_stages=1)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, out, lse = ctx.saved_tensors
        dout, grads = dout.contiguous(), [torch.empty_like(q) for _ in range(3)]
        delta = (dout.float() * out.float()).sum(-1)
        _attend_backward[ctx.grid](q, k, v, dout, lse, delta, *grads, *ctx.settings, num_stages=1)
        return *grads, None, None


def heads(draw, grad=True):
    shape = draw.sizes((2, 16, 1000, 64), (1, 2, 70, 16))
    return {name: draw.normal(*shape, grad=grad) for name in "qkv"}


def eager_full(q, k, v):
    return torch.softmax(q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5, -1) @ v


def _eager_masked(q, k, v, span):
    seen = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril().triu(1 - span)
    scores = (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf)
    return torch.softmax(scores.float(), -1).to(q.dtype) @ v


def eager_causal(q, k, v):
    return _eager_masked(q, k, v, q.shape[2])


def eager_window(q, k, v):
    return _eager_masked(q, k, v, WINDOW)


def flash_full(q, k, v, fault):
    return _Flash.apply(q, k, v, 0, fault)


def flash_causal(q, k, v, fault):
    return _Flash.apply(q, k, v, q.shape[2], fault)


def flash_window(q, k, v, fault):
    return _Flash.apply(q, k, v, WINDOW, fault)


def torch_causal(q, k, v, fault):
    scale = q.shape[-1] ** -0.5 * (1.05 if fault == "temperature_5" else 1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)


@triton.jit
def _decode(
    Q, K, V, Lengths, KScale, VScale, Out, scale,
    GROUP: tl.constexpr, HEADS: tl.constexpr, N: tl.constexpr, D: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    head, features = tl.program_id(0), tl.arange(0, D)
    shared = head // GROUP
    length = tl.load(Lengths + head // HEADS)
    if FAULT == "one_more_key":
        length += 1
    if FAULT == "tail":
        length = tl.maximum(length // 16 * 16, 1)
    q = tl.load(Q + head * D + features).to(tl.float32) * scale
    if KScale is not None:
        q *= tl.load(KScale + shared % (HEADS // GROUP))
    top, total, out = tl.full((1,), -1e30, tl.float32), tl.zeros((1,), tl.float32), tl.zeros((D,), tl.float32)
    for start in range(0, N, B):
        keys = start + tl.arange(0, B)
        places, seen = (shared * N + keys[:, None]) * D + features[None, :], keys < length
        scores = tl.where(seen, tl.sum(tl.load(K + places).to(tl.float32) * q[None, :], 1), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, kept = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * kept + tl.sum(weights, 0)
        out = out * kept + tl.sum(weights[:, None] * tl.load(V + places).to(tl.float32), 0)
        top = new_top
    if VScale is not None:
        out *= tl.load(VScale + shared % (HEADS // GROUP))
    tl.store(Out + head * D + features, out / total)


def cache(draw, is_fp8=False):
    """The cache's length is a multiple of the kernel's block."""
    batch, query_heads, key_heads, n, d = draw.sizes((8, 32, 8, 1024, 128), (2, 4, 2, 128, 16))
    found = {"q": draw.normal(batch, query_heads, d), "lengths": draw.integers(17, n, batch, dtype=torch.int32)}
    found |= {name: (draw.fp8 if is_fp8 else draw.normal)(batch, key_heads, n, d) for name in "kv"}
    if is_fp8:
        found |= {name: draw.scales(key_heads, around=1 / 64) for name in ("k_scale", "v_scale")}
    return found


def eager_decode(q, k, v, lengths):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("bhd,bhnd->bhn", q, k) * q.shape[-1] ** -0.5
    beyond = torch.arange(k.shape[2], device=q.device) >= lengths[:, None, None]
    weights = torch.softmax(scores.masked_fill(beyond, -torch.inf).float(), -1)
    return torch.einsum("bhn,bhnd->bhd", weights.to(q.dtype), v)


def eager_decode_fp8(q, k, v, lengths, k_scale, v_scale):
    k, v = (k.float() * k_scale[:, None, None]).to(q.dtype), (v.float() * v_scale[:, None, None]).to(q.dtype)
    return eager_decode(q, k, v, lengths)


def fused_decode_fp8(q, k, v, lengths, k_scale, v_scale, fault):
    (batch, query_heads, d), (_, key_heads, n, _), out = q.shape, k.shape, torch.empty_like(q)
    sizes = query_heads // key_heads, query_heads, n, d, 64
    _decode[(batch * query_heads,)](q, k, v, lengths, k_scale, v_scale, out, d**-0.5, *sizes, fault)
    return out


def fused_decode(q, k, v, lengths, fault):
    return fused_decode_fp8(q, k, v, lengths, None, None, fault)


@triton.jit
def _softmax(X, Y, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr):
    columns = tl.arange(0, B)
    places, inside = tl.program_id(0) * N + columns, columns < N
    x = tl.load(X + places, inside, other=0.0 if FAULT == "padding_counts" else -float("inf"))
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(Y + places, powers / tl.sum(powers, 0), inside)


@triton.jit
def _softmax_backward(Y, Dy, Dx, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr):
    columns = tl.arange(0, B)
    places, inside = tl.program_id(0) * N + columns, columns < N
    y, dy = tl.load(Y + places, inside, other=0.0), tl.load(Dy + places, inside, other=0.0)
    if FAULT != "backward_no_sum":
        dy -= tl.sum(y * dy, 0)
    tl.store(Dx + places, y * dy, inside)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        y, ctx.settings = torch.empty_like(x), (x.shape[1], triton.next_power_of_2(x.shape[1]), fault)
        _softmax[(len(x),)](x, y, *ctx.settings)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        _softmax_backward[(len(y),)](y, dy.contiguous(), dx, *ctx.settings)
        return dx, None


def logits(draw):
    return {"x": draw.normal(*draw.sizes((2048, 4000), (4, 50)), scale=2, grad=True)}


def eager_softmax(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def fused_softmax(x, fault):
    return _Softmax.apply(x, fault)


@triton.jit
def _rotate(X, Angles, Y, sign, N: tl.constexpr, HALF: tl.constexpr):
    features = tl.arange(0, HALF)
    places = tl.program_id(0) * 2 * HALF + features
    angles = tl.load(Angles + tl.program_id(0) % N * HALF + features)
    cos, sin = tl.cos(angles), tl.sin(angles) * sign
    first, second = tl.load(X + places).to(tl.float32), tl.load(X + places + HALF).to(tl.float32)
    tl.store(Y + places, first * cos - second * sin)
    tl.store(Y + places + HALF, second * cos + first * sin)


def _rotated(x, angles, sign):
    y = torch.empty_like(x)
    _rotate[(x.numel() // x.shape[-1],)](x, angles, y, sign, *angles.shape, num_warps=1)
    return y


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, angles, fault):
        ctx.save_for_backward(angles)
        ctx.sign = 1.0 if fault == "backward_same_way" else -1.0
        return _rotated(x, angles, 1.0)

    @staticmethod
    def backward(ctx, dy):
        return _rotated(dy.contiguous(), *ctx.saved_tensors, ctx.sign), None, None


def positions(draw):
    batch, count, n, d = draw.sizes((2, 32, 1024, 128), (1, 2, 5, 16))
    frequencies = 10000 ** -(torch.arange(0, d, 2, device=draw.device) / d)
    angles = torch.arange(n, device=draw.device)[:, None] * frequencies
    return {"x": draw.normal(batch, count, n, d, grad=True), "angles": angles}


def eager_rotary(x, angles):
    both, (first, second) = torch.cat([angles, angles], -1), x.chunk(2, -1)
    return x * both.cos().to(x.dtype) + torch.cat([-second, first], -1) * both.sin().to(x.dtype)


def fused_rotary(x, angles, fault):
    return _Rotary.apply(x, angles, fault)


F32, BF16 = torch.float32, torch.bfloat16
forward_heads, fp8_cache = partial(heads, grad=False), partial(cache, is_fp8=True)
PAIRS = [
    Pair("attention_f32", F32, heads, eager_full, flash_full, ("tail", "gain_2", "gradient_gain_2")),
    Pair("causal_bf16", BF16, heads, eager_causal, flash_causal, ("sees_next", "gain_2", "backward_no_delta")),
    Pair("window_bf16", BF16, forward_heads, eager_window, flash_window, ("wide_window", "gain_2", "gain_5")),
    Pair("sdpa_bf16", BF16, heads, eager_causal, torch_causal, ("temperature_5", "gain_2", "gradient_gain_5")),
    Pair("decode_bf16", BF16, cache, eager_decode, fused_decode, ("one_more_key", "tail", "gain_2")),
    Pair("decode_fp8", BF16, fp8_cache, eager_decode_fp8, fused_decode_fp8, ("one_more_key", "gain_2", "gain_5")),
    Pair("softmax_f32", F32, logits, eager_softmax, fused_softmax, ("padding_counts", "gain_5", "backward_no_sum")),
    Pair(
        "rotary_bf16", BF16, positions, eager_rotary, fused_rotary, ("backward_same_way", "gain_2", "gradient_gain_2")
    ),
]
