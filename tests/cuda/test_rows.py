"""The hand-written row kernels, as the library launches them, against the CPU's kernels."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.nn.functional.attention import attend
from hpctensor_kernels import cpu, cuda, softmax_norms
from hpctensor_kernels.cuda import compiler, rows
from tests.support import emulator
from tests.support.rows import FORMULAS, VIEWS, agree, operands_of

#: Rows and lengths. For float32: teams of 1, 8 and 32 threads with idle teams after them, blocks of
#: 2 and 16 warps, and rows of several tiles.
SHAPES = [(3, 1), (260, 3), (37, 21), (9, 509), (2, 513), (2, 8191), (2, 16384 + 2051)]


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that are launched."""
    names, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *given: names.append(given[1]) or build(*given))
    return names


def check(name, shape, dtype, view="x", **options):
    def run(backend):
        given = operands_of(name, shape, dtype, backend, view, **options)
        made = getattr(softmax_norms, name.upper())(backend, *given, dims=(len(shape) - 1,))
        return [backend.to_host(x) for x in (made if isinstance(made, list) else [made])]

    agree(run(cuda), run(cpu), dtype, f"{name} {shape} {view} {options}")


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(("dtype", "kind", "width"), [("f4", "float", 4), ("f8", "double", 2)])
def test_each_kernel_at_each_size_of_team(launched, name, dtype, kind, width):
    for count, length in SHAPES:
        check(name, (count, length), dtype)
        check(name, (count, length + -length % 4), dtype, absent=count % 2)
    for length in 5, 8, 1028:
        check(name, (8, length), dtype, extreme=True)
    assert len(launched) == 2 * len(SHAPES) + 3
    assert set(launched) == {f"{name}<{kind}, 1>", f"{name}<{kind}, {width}>"}


@pytest.mark.parametrize("name", FORMULAS)
def test_strided_and_misaligned_operands(launched, name):
    for view in VIEWS:
        check(name, (2, 3, 2, 3, 12), "f4", view)
    assert len(launched) == len(VIEWS) and all(x.startswith(f"{name}<") for x in launched)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.standin
def test_no_races_in_shared_memory(launched, name):
    with emulator.sanitized("thread"):
        check(name, (2, 1100), "f4")
    assert launched == [f"{name}<float, 4>"]


@pytest.mark.standin
def test_a_missing_barrier_would_be_noticed(monkeypatch):
    source = compiler.read("norms.cu")
    broken = source.replace("__syncthreads();  // The next fold", "//")
    assert broken != source
    monkeypatch.setattr(compiler, "read", lambda file: broken)
    with emulator.sanitized("thread"), pytest.raises(emulator.LaunchError, match="data race"):
        check("layer_norm", (1, 1100), "f4")


@pytest.mark.parametrize("name", ["masked_softmax", "cross_entropy", "norm_back"])
@pytest.mark.standin
def test_idle_threads_stay_inside_the_arrays(name):
    with emulator.sanitized("address"):
        check(name, (3, 21), "f4")


def test_empty_rows_and_a_few_very_long_ones_take_generated_passes(launched):
    for shape in (0, 5), (3, 0), (1, rows.LONG_ROW + 1):
        for name in "softmax", "layer_norm":
            check(name, shape, "f4")
    assert launched and not any("<" in name for name in launched)


def test_launch_shapes_fit_a_gpu_at_any_size():
    for count, length in [(1, 1), (1 << 36, 1), (1 << 25, 1000), (1 << 20, 1 << 16), (40, 1 << 33)]:
        blocks, threads, team = rows.shape_of(count, 4 * length)
        assert blocks < 1 << 31 and 64 <= threads <= 512 and (team == threads or team <= 32)
        assert (blocks - 1) * threads < count * team <= blocks * threads


@pytest.mark.mpi
@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 1e-2), ("f4", 1e-5)])
def test_the_layers_reach_these_kernels(launched, dtype, tolerance):
    functional, values = ht.nn.functional, np.random.default_rng(0).normal(size=(8, 8))

    def run(device):
        mesh = ht.init_mesh(device=device)
        x = ht.shard_tensor(values.astype(dtype), mesh, [ht.Shard(0)], requires_grad=True)
        y = functional.softmax(functional.layer_norm(x, 8), 1) + functional.log_softmax(x, 1)
        y = functional.rms_norm(y, 8).reshape(8, 2, 4)
        y = functional.scaled_dot_product_attention(y, y, y, is_causal=True)
        y = attend(y, y, y, [], 0, True, None, need_weights=True)[0].reshape(8, 8)
        functional.cross_entropy(y, np.arange(8)).backward()
        return y.numpy(), x.grad.numpy()

    for found, expected in zip(run("cuda"), run("cpu"), strict=True):
        np.testing.assert_allclose(found, expected, tolerance, tolerance, strict=True)
    assert {name.partition("<")[0] for name in launched} >= set(FORMULAS)
