"""A Linear in each half type, against the same layer in float32."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import close, ours, row


def linear(dtype, rows, width):
    """Its values are exact in all three dtypes."""
    rng = np.random.default_rng(0)
    layer = ht.nn.Linear(width, width, bias=False, dtype=dtype, placements=[ht.Shard(0)])
    layer.load_state_dict({"weight": rng.integers(-8, 8, (width, width)).astype("f4") / 256})
    given = rng.integers(-8, 8, (rows, width)).astype("f4") / 8
    x = ht.shard_tensor(given, placements=[ht.Replicate()]).astype(dtype)
    forward = ht.no_grad()(lambda: layer(x))
    return forward, forward().local.astype("f4")


for half in "float16", "bfloat16":
    for rows, width in (512, 2048), (1, 4096):
        row(
            f"{half} Linear, {rows} x {width}",
            ours(linear, half, rows, width),
            ours(linear, "float32", rows, width, name="in float32", target=1.3),
            check=close(atol=0.02),
        )
