"""Attention on the CPU: binds the printed kernels to blocks, and shares large calls among threads."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from hpctensor_kernels.attention import Blocks, Settings
from hpctensor_kernels.cpu import compiler, threads, trampoline
from hpctensor_kernels.cpu.attention_printer import Variant, printed, scratch_bytes
from hpctensor_kernels.cpu.matrices import widest
from hpctensor_kernels.cpu.target import host

#: A thread is worth starting for so many scores.
_THREAD_SCORES = 1 << 16
_GRADIENTS = ("to_query", "to_key", "to_value", "to_mask")


def most_scores(blocks: Blocks, settings: Settings) -> int | None:
    """Return None, unless there are draws to make or a mask to copy."""
    return 1 << 20 if settings.dropout or not _readable(blocks.mask) else None


def attend(blocks: Blocks, settings: Settings) -> None:
    """Fold the keys into the results or, if there are gradients, add to those."""
    for at in range(5):  # The others are made by the caller, with dense rows.
        if not _readable(blocks[at]):
            blocks = blocks._replace(**{blocks._fields[at]: blocks[at].copy()})
    workers = threads.count
    if workers > 1:
        scores = math.prod(blocks.out.shape[:-1]) * blocks.key.shape[-2]
        workers = min(workers, scores // _THREAD_SCORES)
    if workers > 1:
        _in_threads(blocks, settings, workers)
    else:
        _run(blocks, settings)


def _readable(block: Any) -> bool:
    return block is None or block.strides[-1] == block.itemsize or block.shape[-1] < 2


def _run(blocks: Blocks, settings: Settings) -> None:
    kinds = [None if x is None else (x.shape, x.strides, x.dtype.char) for x in blocks]
    launch, room, offsets = _bound(*kinds)
    launch(
        np.empty(room, np.uint8),
        offsets,
        *[offsets if x is None else x for x in blocks],
        settings.scale,
        settings.dropout,
        settings.gain,
        settings.diagonal,
    )


@lru_cache(maxsize=128)
def _bound(*given: Any) -> tuple[Callable[..., None], int, Any]:
    """Return the launch for blocks with some shapes, strides and dtypes, its scratch and its offsets."""
    kinds = Blocks(*given)
    (*batch, queries, values), (keys, features) = kinds.out[0], kinds.key[0][-2:]
    steps = np.zeros((len(batch) + 1, len(kinds)), np.int64)
    for at, kind in enumerate(kinds):
        if kind is not None:
            steps[:, at] = [step * (n > 1) for n, step in zip(*kind[:2], strict=True)][:-1]
    heads = math.prod(batch)
    offsets = np.indices(batch, np.int64).reshape(len(batch), heads).T @ steps[:-1]

    dtype, table = np.dtype(kinds.out[2]), []
    width = widest() * host().vector_bytes // dtype.itemsize
    # A last few queries, and those of decoding, take a kernel that is one vector wide.
    wide = queries if queries % width > width // 2 else queries - queries % width
    options = [x is not None for x in (kinds.draws, kinds.to_query, kinds.to_mask)]
    for vectors, first, stop in ((widest(), 0, wide), (1, wide, queries)):
        if first < stop:
            variant = Variant(dtype, vectors, kinds.mask[2] if kinds.mask else "", *options)
            words = [heads, first, stop, keys, features, values, *steps[-1].tolist()]
            table += trampoline.entry(_compiled(variant), words)
    params = [dtype, np.dtype(np.float32), dtype, np.dtype(np.int64)]
    launch = trampoline.function(2 + len(kinds), params, table)
    return launch, scratch_bytes(features, values), np.ascontiguousarray(offsets)


@lru_cache(maxsize=128)
def _compiled(variant: Variant) -> int:
    return compiler.address(("attention", variant, Blocks._fields), partial(printed, variant))


def _in_threads(blocks: Blocks, settings: Settings, workers: int) -> None:
    """Cut a batch dim, or else the queries. A gradient that the parts share gets a copy for each."""
    *batch, queries, _ = blocks.out.shape
    even = [dim for dim, n in enumerate(batch) if n >= 4 * workers or not n % workers]
    if even:
        dim = even[0]
        cuts = [batch[dim] * k // workers for k in range(workers + 1)]
    else:
        dim = len(batch)
        seen = np.arange(queries) + settings.diagonal + 1
        work = seen.clip(1, blocks.key.shape[-2]).cumsum()
        cuts = [0, *work.searchsorted(work[-1] * np.arange(1, workers) / workers).tolist(), queries]
    jobs, copies = list[Callable[[], None]](), []
    for start, stop in pairwise(dict.fromkeys(cuts)):
        part = blocks.part(dim, slice(start, stop))
        for name in _GRADIENTS if start else ():
            if (shared := getattr(blocks, name)) is not None and getattr(part, name) is shared:
                copies.append((shared, own := np.zeros(shared.shape, shared.dtype)))
                part = part._replace(**{name: own})
        diagonal = settings.diagonal + start * (dim == len(batch))
        jobs.append(partial(_run, part, settings._replace(diagonal=diagonal)))
    threads.share(jobs)
    for shared, own in copies:
        shared += own
