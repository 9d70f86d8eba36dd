"""PyTorch as the oracle for layers: the same call on both, over many layouts, forward and backward."""

import numpy as np
import torch

import hpctensor as ht
from tests.support.layouts import place, random_spec

torch.set_num_threads(1)


def assert_close(ours, theirs, what=""):
    """Check a tensor's shape, dtype and values against PyTorch's."""
    expected = theirs.detach().numpy()
    np.testing.assert_allclose(ours.numpy(), expected, 1e-9, 1e-11, err_msg=what, strict=True)


def assert_matches(ours, theirs, arrays, mesh, trials=4, wrap=lambda f: f):
    """Compare two functions or modules, with their gradients and state, as layouts change at random.

    Modules keep their state from one trial to the next, so trials are also steps.
    """
    rng = np.random.default_rng(len(arrays) + sum(map(np.size, arrays)))
    is_module = isinstance(ours, ht.nn.Module)
    if is_module:
        with torch.no_grad():
            for p in theirs.double().parameters():
                p.copy_(torch.from_numpy(rng.normal(size=p.shape) / 2))
        ours.double().load_state_dict({k: v.numpy() for k, v in theirs.state_dict().items()})
    call = wrap(ours)
    for trial in range(trials if mesh.size > 1 else 1 + is_module):
        given = [place(a, random_spec(rng, mesh, a.shape, a.dtype)) for a in arrays]
        twins = [torch.tensor(a) for a in arrays]
        pairs = [
            (x.requires_grad_(), t.requires_grad_())
            for x, t in zip(given, twins, strict=True)
            if x.dtype.kind == "f"
        ]
        if is_module:
            ours.zero_grad(), theirs.zero_grad()
            for name, p in ours.named_parameters():
                pairs.append(
                    (
                        p.place_(random_spec(rng, mesh, p.shape, p.dtype)) if trial else p,
                        theirs.get_parameter(name),
                    )
                )
        what = f"{[x.spec.splits for x in given]} {[x.spec.splits for x, _ in pairs]}"
        results, expected = call(*given), theirs(*twins)
        if not isinstance(results, tuple):
            results, expected = (results,), (expected,)
        total = reference = 0
        for result, wanted in zip(results, expected, strict=True):
            assert (result is None) == (wanted is None)
            if result is not None:
                assert_close(result, wanted, what)
                seed = rng.normal(size=result.shape)
                total = (
                    total + (result * place(seed, random_spec(rng, mesh, seed.shape, float))).sum()
                )
                reference = reference + (wanted * torch.tensor(seed)).sum()
        total.backward(), reference.backward()
        for x, twin in pairs:
            assert x.grad.spec is x.spec
            assert_close(x.grad, twin.grad, what)
        for name, buffer in ours.named_buffers() if is_module else ():
            assert_close(buffer, theirs.get_buffer(name), name)
