"""Losses over a vocabulary, and over single logits."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from .pair import Pair

IGNORED, SMOOTHING, TEMPERATURE = -100, 0.1, 2.0


def _block(width):
    return 4096 if width > 4096 else 32


@triton.jit
def _log_sum_exp(Row, factor, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr):
    top, total = tl.full((1,), -1e30, tl.float32), tl.zeros((1,), tl.float32)
    for start in range(0, N // B * B if FAULT == "tail" else N, B):
        columns = start + tl.arange(0, B)
        x = tl.where(columns < N, tl.load(Row + columns, columns < N).to(tl.float32) * factor, -float("inf"))
        new_top = tl.maximum(top, tl.max(x, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top), 0)
        top = new_top
    return tl.sum(top + tl.log(total), 0)


@triton.jit
def _cross_entropy(X, Targets, Losses, Lse, smoothing, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr):
    row = tl.program_id(0)
    target, lse = tl.load(Targets + row), _log_sum_exp(X + row * N, 1.0, N, B, FAULT)
    sums = tl.zeros((B,), tl.float32)
    for start in range(0, N, B):
        columns = start + tl.arange(0, B)
        sums += tl.load(X + row * N + columns, columns < N, other=0.0).to(tl.float32)
    chosen = tl.load(X + row * N + tl.maximum(target, 0)).to(tl.float32)
    loss = lse - (1 - smoothing) * chosen - smoothing * tl.sum(sums, 0) / N
    tl.store(Losses + row, tl.where(target >= 0, loss, 0.0))
    tl.store(Lse + row, lse)


@triton.jit
def _cross_entropy_backward(
    X, Targets, Lse, Factor, Dx, smoothing, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr
):
    row, columns = tl.program_id(0), tl.program_id(1) * B + tl.arange(0, B)
    target, x = tl.load(Targets + row), tl.load(X + row * N + columns, columns < N).to(tl.float32)
    dx = tl.exp(x - tl.load(Lse + row)) - tl.where(columns == target, 1 - smoothing, 0.0)
    if FAULT != "backward_no_smoothing":
        dx -= smoothing / N
    if FAULT != "backward_not_ignored":
        dx = tl.where(target >= 0, dx, 0.0)
    tl.store(Dx + row * N + columns, dx * tl.load(Factor), columns < N)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets, smoothing, fault):
        rows, width = logits.shape
        losses, lse = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
        ctx.settings = smoothing, width, _block(width), fault
        _cross_entropy[(rows,)](logits, targets, losses, lse, *ctx.settings)
        count = targets.new_full((), rows) if fault == "counts_ignored" else (targets != IGNORED).sum()
        ctx.save_for_backward(logits, targets, lse, count)
        return losses.sum() / count

    @staticmethod
    def backward(ctx, dloss):
        logits, targets, lse, count = ctx.saved_tensors
        (rows, width), dx = logits.shape, torch.empty_like(logits)
        grid = rows, triton.cdiv(width, _block(width))
        _cross_entropy_backward[grid](logits, targets, lse, dloss / count, dx, *ctx.settings)
        return dx, None, None, None


def labelled(draw):
    rows, width = draw.sizes((256, 50257), (6, 70))
    targets = draw.integers(0, width, rows)
    targets[::32] = IGNORED
    return {"logits": draw.normal(rows, width, scale=3, grad=True), "targets": targets}


def eager_entropy(logits, targets):
    return F.cross_entropy(logits.float(), targets)


def fused_entropy(logits, targets, fault):
    return _CrossEntropy.apply(logits, targets, 0.0, fault)


def eager_smoothed(logits, targets):
    return F.cross_entropy(logits, targets, label_smoothing=SMOOTHING)


def fused_smoothed(logits, targets, fault):
    return _CrossEntropy.apply(logits, targets, SMOOTHING, fault)


@triton.jit
def _divergence(Student, Teacher, Out, factor, N: tl.constexpr, B: tl.constexpr, FAULT: tl.constexpr):
    student, teacher = Student + tl.program_id(0) * N, Teacher + tl.program_id(0) * N
    student_lse, teacher_lse = _log_sum_exp(student, factor, N, B, FAULT), _log_sum_exp(teacher, factor, N, B, FAULT)
    sums = tl.zeros((B,), tl.float32)
    for start in range(0, N, B):
        columns = start + tl.arange(0, B)
        log_q = tl.load(student + columns, columns < N).to(tl.float32) * factor - student_lse
        log_p = tl.load(teacher + columns, columns < N).to(tl.float32) * factor - teacher_lse
        sums += tl.where(columns < N, tl.exp(log_p) * (log_p - log_q), 0.0)
    tl.store(Out + tl.program_id(0), tl.sum(sums, 0) / (factor * factor))


def two_models(draw):
    return {name: draw.normal(*draw.sizes((256, 32000), (4, 70)), scale=3) for name in ("student", "teacher")}


def eager_distill(student, teacher):
    log_q, log_p = F.log_softmax(student / TEMPERATURE, -1), F.log_softmax(teacher / TEMPERATURE, -1)
    return (log_p.exp() * (log_p - log_q)).sum(-1) * TEMPERATURE**2


def fused_distill(student, teacher, fault):
    rows, width = student.shape
    out = student.new_empty(rows)
    _divergence[(rows,)](student, teacher, out, 1 / TEMPERATURE, width, _block(width), fault)
    return out


@triton.jit
def _binary_entropy(X, Labels, Parts, n, B: tl.constexpr, FAULT: tl.constexpr):
    places = tl.program_id(0) * B + tl.arange(0, B)
    x, labels = tl.load(X + places, places < n, other=0.0), tl.load(Labels + places, places < n, other=0)
    losses = tl.maximum(x, 0.0) - x * labels.to(tl.float32) + tl.log(1 + tl.exp(-tl.abs(x)))
    if FAULT != "padding_counts":
        losses = tl.where(places < n, losses, 0.0)
    tl.store(Parts + tl.program_id(0), tl.sum(losses, 0))


def clicks(draw):
    shape = draw.sizes((4099, 1000), (5, 50))
    return {"logits": draw.normal(*shape, scale=2), "labels": draw.integers(0, 2, *shape, dtype=torch.uint8)}


def eager_binary(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, labels.float())


def fused_binary(logits, labels, fault):
    parts = logits.new_empty(triton.cdiv(logits.numel(), 4096))
    _binary_entropy[(len(parts),)](logits, labels, parts, logits.numel(), 4096, fault)
    return parts.sum() / logits.numel()


F32, BF16 = torch.float32, torch.bfloat16
PAIRS = [
    Pair(
        "entropy_bf16", BF16, labelled, eager_entropy, fused_entropy, ("tail", "counts_ignored", "backward_not_ignored")
    ),
    Pair(
        "smoothed_f32",
        F32,
        labelled,
        eager_smoothed,
        fused_smoothed,
        ("tail", "gradient_gain_2", "backward_no_smoothing"),
    ),
    Pair("distill_bf16", BF16, two_models, eager_distill, fused_distill, ("tail", "gain_2", "gain_5")),
    Pair("binary_f32", F32, clicks, eager_binary, fused_binary, ("padding_counts", "gain_2", "gain_5")),
]
