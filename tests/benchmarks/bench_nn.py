"""Our compiled layers, against PyTorch's on the same block of each rank."""

from functools import partial

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import row


def compared(name, *args):
    import torch

    torch.set_num_threads(1)
    x = ht.random.default_rng(0).standard_normal((4096, 4096), "f4") * 3
    block = torch.from_numpy(x.local)
    ours, theirs = getattr(ht.nn.functional, name), getattr(torch.nn.functional, name)
    exact = theirs(block.double(), *args).numpy()
    errors = [np.abs(y - exact).max() for y in (ours(x, *args).local, theirs(block, *args).numpy())]
    assert errors[0] <= 2 * errors[1], errors
    return lambda: ours(x, *args), lambda: theirs(block, *args)


for name, *args in [("softmax", -1), ("layer_norm", (4096,)), ("gelu",)]:
    work = f"nn {name} of 4096² float32"
    row(work, "PyTorch on the local block", 1.0)(partial(compared, name, *args))
