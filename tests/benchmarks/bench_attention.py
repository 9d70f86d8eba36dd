"""Causal attention on a sequence that is sharded, forward and backward, against PyTorch's."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, close, note, ours, peer, row
from tests.benchmarks.scratch import forget_peak, resident

HEADS, TOKENS, FEATURES = 4, 8192, 64


def measured(make_step, tokens):
    """Return the step, its results for each half of the tokens, and what it and its operands hold.

    That is the growth of the resident memory, over all ranks, after a short call has loaded the code.
    """

    def operand(seed, count):
        halves = range(2) if COMM.size == 1 else [COMM.rank]
        made = np.empty((1, HEADS, count // COMM.size, FEATURES), np.float32)
        for half, part in zip(halves, np.split(made, len(halves), 2), strict=True):
            for head in range(HEADS):
                np.random.default_rng([seed, half, head]).standard_normal(None, "f4", part[0, head])
        return made

    make_step(*(operand(seed, 256) for seed in range(4)))()
    forget_peak()
    before = resident("VmRSS")
    step = make_step(*(operand(seed, tokens) for seed in range(4)))
    step()
    results = step()
    growth = COMM.allreduce(resident("VmHWM") - before) / 2**20
    return step, [*(x.swapaxes(1, 2) for x in results), [] if COMM.rank else [growth]]


def with_tensors(*blocks):
    *operands, g = (ht.from_local(x, placements=[ht.Shard(2)]) for x in blocks)
    q, k, v = (x.requires_grad_() for x in operands)

    def step():
        q.grad = k.grad = v.grad = None
        out = ht.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        out.backward(g)
        return [x.local for x in (out.detach(), q.grad, k.grad, v.grad)]

    return step


def with_torch(*arrays):
    import torch

    *operands, g = map(torch.from_numpy, arrays)
    q, k, v = (x.requires_grad_() for x in operands)

    def step():
        q.grad = k.grad = v.grad = None
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        out.backward(g)
        return [x.numpy() for x in (out.detach(), q.grad, k.grad, v.grad)]

    return step


def same(mine, theirs):
    close(atol=2e-5)(mine[:4], theirs[:4])
    (ours_peak,), (their_peak,) = mine[4], theirs[4]
    note(
        f"Attention and its operands hold {ours_peak:.0f} MiB over both ranks at the peak, which is "
        f"{ours_peak / their_peak:.2f} of PyTorch's {their_peak:.0f} MiB (target 1.5)."
    )


row(
    f"causal attention, {HEADS} heads, {TOKENS:,} sharded tokens, forward and backward",
    ours(measured, with_tensors, TOKENS),
    peer("PyTorch", measured, with_torch, TOKENS, ranks=1, threads=2, spins=True, target=1.3),
    check=same,
)
