"""Tensors on GPUs: getting values in and out, sharing blocks, other threads, files and profiles."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.io import tiles
from hpctensor_kernels import cuda
from tests.support.device import busy
from tests.support.layouts import place, specs_for
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

ARRAY = np.arange(35.0).reshape(7, 5)


@pytest.fixture
def gpus(mesh):
    return ht.init_mesh(mesh.shape, mesh.dim_names, device="cuda")


class Foreign:
    """Another library's array on the GPU."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def test_a_named_device_keeps_the_layout_and_sends_nothing(gpus):
    for spec in specs_for(gpus, ARRAY):
        x = place(ARRAY, spec)
        with ht.profile() as p:
            host = x.to_device("cpu")
            back = host.to_device("cuda")
        assert not p.collectives and x.to_device("cuda") is x.to_device(gpus) is x
        assert (host.mesh, host.spec.splits, back.spec) == (gpus.on("cpu"), spec.splits, spec)
        assert_matches([host, back], [ARRAY] * 2)
    pending = ht.asarray(ARRAY).sum(0)
    assert pending.to_device("cpu").placements == pending.placements
    assert_matches(pending.to_device("cpu"), ARRAY.sum(0))


def test_sub_meshes_and_outsiders_change_device(gpus):
    own = ARRAY + gpus.coordinate[0] * (gpus.ndim > 1)
    assert_matches(ht.shard_tensor(own, gpus[gpus.dim_names[-1]]).to_device("cpu"), own)
    first = ht.shard_tensor(ARRAY, ht.ProcessMesh([0], device="cpu")).to_device("cuda")
    assert first.local.shape == ((0, 0) if gpus.rank else ARRAY.shape)
    assert_matches(first.to_device(gpus), ARRAY)


def test_gradients_cross_devices(gpus):
    x = ht.shard_tensor(ARRAY, gpus.on("cpu"), requires_grad=True)
    (x.to_device("cuda") * x.to_device("cuda")).sum().backward()
    assert x.grad.mesh is x.mesh
    assert_matches(x.grad, 2 * ARRAY)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [np.asarray, cuda.bring, lambda a: Foreign(cuda.bring(a))])
def test_a_global_value_may_be_on_either_device(gpus, device, kind):
    with gpus.on(device) as mesh:
        x, given = ht.zeros(ARRAY.shape), kind(ARRAY)
        x[...] = given
        made = [ht.shard_tensor(given), ht.asarray(given), x, x + given - x, given + x - x]
    assert all(tensor.mesh is mesh for tensor in made)
    assert_matches(made, [ARRAY] * 5)


@pytest.mark.standin
def test_only_a_ranks_own_part_is_uploaded(gpus):
    before = cuda.xp.standin.to_device
    x = ht.shard_tensor(ARRAY)
    assert cuda.xp.standin.to_device - before == x.local.nbytes


def test_blocks_are_shared_without_a_copy(gpus):
    block, rows = cuda.xp.zeros((gpus.rank + 1, 3)), [ht.Shard(0)] * gpus.ndim
    for given in (block, Foreign(block)):
        x = ht.from_local(given, gpus, rows)
        x += 1
        views = x.local, cuda.xp.from_dlpack(x.local), cuda.xp.asarray(Foreign(x.local))
        assert {view.data.ptr for view in views} == {block.data.ptr}
    assert (block.get() == 2).all()
    whole = ht.asarray([1.0, 2.0])
    assert cuda.xp.from_dlpack(whole).data.ptr == whole.local.data.ptr


def test_values_come_back_as_numpys(gpus):
    whole, x = ht.asarray(ARRAY.tolist()), ht.asarray(ARRAY)
    for array in (np.asarray(whole), whole.numpy(), x.numpy(), gpus.comm.bcast(x.numpy(root=0))):
        assert type(array) is np.ndarray and np.array_equal(array, ARRAY)
    assert (str(whole), f"{x.sum():.1f}", x[1, 1].item()) == (str(ARRAY), "595.0", 6)
    assert "device='cuda'" in repr(x)
    with pytest.raises(ValueError, match="on a GPU"):
        np.asarray(whole, copy=False)


def test_the_wrong_devices_block_is_refused_on_every_rank(gpus):
    last, host = gpus.rank == gpus.size - 1, gpus.on("cpu")
    with pytest.raises(
        TypeError, match=f"CuPy arrays, but rank {gpus.size - 1} gave one on the host"
    ):
        ht.from_local(ARRAY if last else cuda.bring(ARRAY), gpus)
    with pytest.raises(TypeError, match=r"NumPy arrays, but rank .* on the GPU"):
        ht.from_local(cuda.bring(ARRAY) if last else ARRAY, host)
    with pytest.raises(ValueError, match=r"different meshes.*cuda"):
        ht.ones(3, mesh=gpus) + ht.ones(3, mesh=host)
    with pytest.raises(ValueError, match="unknown device 'cuda:0'"):
        ht.ones(3).to_device("cuda:0")
    if (count := cuda.xp.cuda.runtime.getDeviceCount()) > 1:
        with cuda.xp.cuda.Device((cuda.gpu + last) % count):
            block = cuda.xp.empty(3)
        with pytest.raises(ValueError, match="not on its own GPU"):
            ht.from_local(block, gpus)


@pytest.mark.parametrize(
    "work",
    [lambda x: x + 1, lambda x: x.sum(), lambda x: x.T.copy(), lambda x: x + ARRAY, ht.jit(lambda x: 2 * x)],
)  # fmt: skip
def test_a_new_thread_uses_the_ranks_gpu(gpus, work):
    x = ht.asarray(ARRAY)
    for _ in range(2):  # A miss, and then a hit.
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(work, x).result()
        assert result._local.device.id == cuda.gpu or not result._local.size
    assert_matches(result, work(x).numpy())


@pytest.mark.parametrize("name", ["a.npy", "a.safetensors"])
def test_files_are_read_and_written_in_pieces(gpus, monkeypatch, tmp_path, name):
    monkeypatch.setattr(tiles, "TILE_BYTES", 16)
    monkeypatch.setattr(tiles, "SLAB_TILES", 2)
    path = gpus.comm.bcast(tmp_path) / name
    for spec in specs_for(gpus, ARRAY):
        ht.save(path, place(ARRAY, spec), name=None if name == "a.npy" else "a")
        assert_matches([ht.load(path, placements=spec), ht.load(path, gpus.on("cpu"))], [ARRAY] * 2)


def test_a_checkpoint_moves_between_devices(gpus, tmp_path):
    folder, x = gpus.comm.bcast(tmp_path), ht.asarray(ARRAY)
    ht.checkpoint.save(folder, [x, x.sum(), x.to_device("cpu")])
    for mesh in (gpus, gpus.on("cpu")):
        state = ht.checkpoint.load(folder, mesh)
        assert {tensor.mesh for tensor in state} == {mesh}
        assert_matches(state, [ARRAY, ARRAY.sum(), ARRAY])


def test_a_profile_waits_for_the_device(gpus):
    x = ht.asarray(ARRAY)
    with ht.profile():
        x + x
        assert not busy()
