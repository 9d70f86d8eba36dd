"""The optimizers' launch over many tensors gives the very bits that the CPU's kernels do."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.optim import updates
from hpctensor_kernels import cpu, cuda, optimizer_update
from hpctensor_kernels.cuda import compiler, multi_tensor
from tests.optim.test_algorithms import OPTIONS
from tests.support import nvrtc
from tests.support.device import STANDIN

ADAM = True, 0.1, None, 0.01, 0.1, 0.999, 0.001, 3.0, 1e-8


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
def test_any_number_size_and_layout_of_blocks(dtype):
    lengths = [0, 1, 4095, 4096, 4097, 9001, *range(2, multi_tensor.SETS + 9)]
    values = abs(np.random.default_rng(0).normal(size=(4, 2 * sum(lengths) + 999))).astype(dtype)
    values[1, 3:6] = np.nan, np.inf, -np.inf

    def run(backend):
        blocks, sets, at = [backend.bring(row.copy()) for row in values], [], 0
        for k, n in enumerate(lengths):
            at += -at % 4 + (k % 3 == 1)  # Every third set is misaligned, and one is strided.
            sets.append([*(x[at : at + n * (1 + (k == 9)) : 1 + (k == 9)] for x in blocks), None])
            at += 2 * n
        updates.adam(backend, sets, ADAM)
        return [backend.to_host(x) for x in blocks]

    found, expected = run(cuda), run(cpu)
    np.testing.assert_array_equal(found, expected)
    assert (expected[0] != values[0]).mean() > 0.4


@pytest.mark.mpi
@pytest.mark.parametrize(("name", "options"), dict(OPTIONS).items())
def test_a_step_is_one_launch_that_compiles_for_gpus(monkeypatch, name, options):
    sources, launches, build = [], [], compiler.build

    def watched(source, kernel):
        launch = build(source, kernel)
        sources.extend([source] * (kernel == multi_tensor.NAME))
        return lambda *args: launches.append(kernel) or launch(*args)

    def run(device):
        mesh, rng = ht.init_mesh(device=device), np.random.default_rng(0)
        params = [ht.nn.Parameter(rng.random(n, "f4"), mesh=mesh) for n in [(5, 3), 7, ()]]
        optimizer = getattr(ht.optim, name)(params, **options)
        for _ in range(3):
            for p in params:
                p.grad = rng.normal(size=p.shape).astype("f4")
            optimizer.step()
        return [p.numpy() for p in params]

    monkeypatch.setattr(compiler, "build", watched)
    optimizer_update._prepare.cache_clear()
    np.testing.assert_equal(run("cuda"), run("cpu"))
    assert launches.count(multi_tensor.NAME) == 3 and len(sources) == 1
    assert not STANDIN or nvrtc.compile_all(sources[0], multi_tensor.NAME).stack == 0
