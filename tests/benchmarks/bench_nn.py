"""Our compiled layers, against PyTorch's on each rank's block and JAX's on two devices."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, close, faster_of, jax_peer, note, ours, peer, row
from tests.benchmarks.peers import jax_sharding


def values():
    return np.random.default_rng(0).standard_normal((4096, 4096), "f4") * 3


def layer(name, *args):
    x, function = ht.asarray(values()), getattr(ht.nn.functional, name)
    return lambda: function(x, *args), function(x, *args).local


def with_torch(name, *args):
    import torch

    block = torch.from_numpy(np.split(values(), 2)[COMM.rank].copy())
    function = getattr(torch.nn.functional, name)
    return lambda: function(block, *args), function(block, *args)


def with_jax(name):
    import jax

    functions = {
        "softmax": jax.nn.softmax,
        "layer_norm": jax.nn.standardize,
        "gelu": lambda x: jax.nn.gelu(x, approximate=False),
    }
    x, function = jax.device_put(values(), jax_sharding("x")), jax.jit(functions[name])
    return lambda: function(x).block_until_ready(), function(x)


def as_accurate(name, *args):
    """Return the check that our largest error against float64 is at most twice PyTorch's."""

    def check(*results):
        import torch

        exact = getattr(torch.nn.functional, name)(torch.from_numpy(values()).double(), *args)
        mine, theirs = (np.abs(y - exact.numpy().ravel()).max() for y in results)
        note(f"The largest error of {name} is {mine:.1e}, and PyTorch's is {theirs:.1e}.")
        assert mine <= 2 * theirs, (mine, theirs)

    return check


for name, *args in [("softmax", -1), ("layer_norm", (4096,)), ("gelu",)]:
    torch_side = peer("PyTorch", with_torch, name, *args, check=as_accurate(name, *args))
    row(
        f"nn {name} of 4096² float32",
        ours(layer, name, *args),
        faster_of(torch_side, jax_peer(with_jax, name), target=1.0),
        check=close(atol=1e-5),
    )
