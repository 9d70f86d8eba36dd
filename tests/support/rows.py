"""Operands for the row formulas, on any back end, and the comparison of their results."""

import inspect
import math

import numpy as np

from hpctensor_kernels import softmax_norms

FORMULAS = [
    "softmax", "masked_softmax", "log_softmax", "softmax_back", "log_softmax_back", "cross_entropy",
    "cross_entropy_back", "layer_norm", "rms_norm", "norm_back",
]  # fmt: skip

#: Ways to lay out the values of a block ``x`` of five dims.
VIEWS = [
    "xp.concatenate([x, x], -1)[..., :x.shape[-1]]",
    "xp.concatenate([x, x[..., :1]], -1)[..., :-1]",
    "xp.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(x.shape)",
    "x.swapaxes(0, 1).copy().swapaxes(0, 1)",
    "x.transpose(3, 2, 1, 0, 4).copy().transpose(3, 2, 1, 0, 4)",
    "x[::-1].copy()[::-1]",
    "x.T.copy().T",
    "xp.broadcast_to(x[:, :1, :, :1], x.shape)",
    "xp.broadcast_to(x[..., :1], x.shape)",
]


def operands_of(name, shape, dtype, backend, view="x", *, absent=False, extreme=False):
    """Return a formula's operands. ``extreme`` needs 8 rows, and ``absent`` leaves out what is optional."""
    rng, kept, length = np.random.default_rng(0), (*shape[:-1], 1), shape[-1]
    x, g = (rng.normal(size=(2, *shape)) * 3).astype(dtype)
    x += np.linspace(0, 9, length, dtype=dtype)  # Later tiles raise the maximum.
    if extreme:
        x[0], x[1, :-1], x[2, -1], x[3, 0], x[4] = -np.inf, -np.inf, np.nan, np.inf, 7
        x[5, :3], x[6, 1:], x[6, 0], x[7] = (-1e30, 3e30, 0), -np.inf, np.nan, x[7] - 1000
    shared = [n if dim % 2 or dim == len(shape) - 1 else 1 for dim, n in enumerate(shape)]
    blocks = {
        "x": x,
        "g": g if name != "cross_entropy_back" else g[..., :1],
        "out": -abs(x) - math.log(length or 1)
        if name == "log_softmax_back"
        else abs(x) / (length or 1),
        "allowed": rng.random(shared) < 0.7,
        "last": np.linspace(-1, length, shape[-2]).astype(np.int64)[:, None],
        "target": rng.integers(-1, length, kept),
        "top": x.max(-1, keepdims=True, initial=-np.inf),
        "mass": 1 + rng.random(kept, dtype),
        "mean": rng.random(kept, dtype),
        "variance": 9 + rng.random(kept),
        **dict(zip(("weight", "bias"), rng.normal(size=(2, length)).astype(dtype), strict=True)),
    }

    def operand(key):
        if key == "eps" or (absent and key in ("allowed", "last", "weight", "bias", "mean")):
            return 1e-3 if key == "eps" else None
        block = backend.bring(blocks[key])
        return eval(view, {"x": block, "xp": backend.xp}) if block.shape == shape else block

    return [operand(key) for key in inspect.signature(getattr(softmax_norms, name)).parameters]


def agree(found, expected, dtype, label):
    """Compare results within a few roundings of each row's largest, and in every NaN and infinity."""
    # A maximum may pass over a NaN, so a row whose result is NaN may have any statistics.
    lost = np.isnan(expected[0]).any(-1, keepdims=True)
    for k, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), label
        a, b = (np.where(lost & (k > 0), 0, x) for x in (a, b))
        scale = np.max(abs(b), -1, keepdims=True, initial=1e-30, where=np.isfinite(b))
        scale = np.maximum(scale, 1) if b.shape[-1] < 8 else scale
        np.testing.assert_allclose(a / scale, b / scale, 0, 32 * np.finfo(dtype).eps, err_msg=label)
