"""Meshes, and resharding between any two layouts, on real ranks."""

import itertools
import threading

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.comm import collectives, transfer
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.moves import mover
from hpctensor.comm.sections import fenced, sections
from hpctensor.layout.routes import route
from tests.support.layouts import all_placements, place, random_spec
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

S0, S1, R = ht.Shard(0), ht.Shard(1), ht.Replicate()
ARRAY = np.arange(35).reshape(7, 5)


@pytest.fixture
def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def test_every_pair_of_placements(mesh):
    for old, new in itertools.product(all_placements(mesh, 2, partial=True), repeat=2):
        source = place(ARRAY, ht.DTensorSpec(mesh, old, ARRAY.shape, int))
        moved = source.reshard(new)
        assert moved.placements == tuple(new) and source.placements == tuple(old)
        assert_matches(moved, ARRAY)
        moved[...] = 0
        assert_matches(source, ARRAY)


@pytest.mark.parametrize("dtype", "?bBhHiIlLefdFD")
@pytest.mark.square
def test_every_dtype_between_ragged_layouts_on_three_axes(line, dtype):
    mesh = ht.init_mesh((2, 1, -1) if line.size % 2 == 0 else (1, -1, 1))
    rng = np.random.default_rng(ord(dtype))
    for _ in range(12):
        array = rng.integers(0, 100, rng.integers(0, 6, rng.integers(0, 4))).astype(dtype)
        old, new = (random_spec(rng, mesh, array.shape, dtype, partial=True) for _ in range(2))
        assert_matches(place(array, old).reshard(new), np.asarray(array), exact=True)


def test_long_pieces_travel_in_parts(line, monkeypatch):
    monkeypatch.setattr(transfer, "MESSAGE_BYTES", 7)
    with ht.profile() as p:
        whole = ht.arange(10 * line.size).reshard([R])
    assert p.messages == 12 * (line.size - 1)
    assert_matches(whole, np.arange(10 * line.size))


@pytest.mark.parametrize("how", ["mpi", "own"])
def test_large_sums_give_all_ranks_the_same_bits(mesh, how, monkeypatch):
    monkeypatch.setattr(collectives, "ALLREDUCE", how)
    blocks = [np.random.default_rng(rank).random(20_011) for rank in range(mesh.size)]
    total = AxisGroup(mesh).all_reduce(blocks[mesh.rank])
    np.testing.assert_allclose(total, sum(blocks))
    assert len(set(mesh.comm.allgather(total.tobytes()))) == 1


def test_teams_number_their_members_in_the_order_of_the_axes(mesh):
    group = AxisGroup(mesh, range(mesh.ndim)[::-1])
    order = list(range(mesh.size))
    assert group.share(group.rank) == group.all_gather(np.array(group.rank)).tolist() == order
    assert group.broadcast(np.array([group.rank]), mesh.size // 2).tolist() == [mesh.size // 2]
    rows, counts = group.all_to_all(np.repeat(group.rank, sum(order)), order)
    assert (rows.tolist(), counts) == (
        np.repeat(order, group.rank).tolist(),
        [group.rank] * mesh.size,
    )
    with pytest.raises(KeyError, match="last"), group.agreement():
        if group.rank == group.size - 1:
            raise KeyError("last")


def test_sub_meshes(mesh):
    sub = mesh[mesh.dim_names[-1]]
    assert (sub.shape, sub.rank, sub.comm.rank) == (mesh.shape[-1:], *mesh.coordinate[-1:] * 2)
    own = ARRAY + 100 * mesh.coordinate[0] * (mesh.ndim > 1)
    assert_matches(ht.shard_tensor(own, sub, [S1]).sum(1), own.sum(1))
    down = ht.asarray(ARRAY).reshard([S1], mesh=sub)
    assert down.mesh is sub
    assert_matches([down, down.reshard(mesh=mesh), down.reshard(mesh=mesh["x"])], [ARRAY] * 3)


def test_ranks_outside_a_mesh_hold_nothing(line):
    last = ht.ProcessMesh(range(line.size)[::-1][:2])
    x = ht.asarray(ARRAY).reshard([S1], mesh=last)
    y = ht.jit(lambda x: (x[1:] - 2 * x[:-1]).sum(0))(x).reshape(5, 1) + x.max()
    assert_matches(y.reshard([S0], mesh=line), (ARRAY[1:] - 2 * ARRAY[:-1]).sum(0)[:, None] + 34)
    if last.rank is None:
        assert x.local.size == x.sum().local.size == 0 and "outside" in repr(x)
        with pytest.raises(RuntimeError, match="outside"):
            float(x.sum())


def test_meshes_on_other_communicators(line, world):
    backwards = world.Split(0, -world.rank)
    x = ht.asarray(ARRAY).reshard(mesh=ht.ProcessMesh(range(world.size), comm=backwards))
    backwards.Free()
    assert x.mesh.rank == world.size - 1 - world.rank
    assert_matches(x, ARRAY)
    with pytest.raises(ValueError, match="different meshes"):
        x + ht.asarray(ARRAY)
    if world.size > 1:
        with pytest.raises(ValueError, match="different members"):
            x.reshard(mesh=ht.ProcessMesh([0], comm=(alone := world.Split(world.rank))))
        alone.Free()


def test_freed_communicators_are_not_leaked(line, world):
    for _ in range(700):  # Each mesh needs three, and MPICH has 2,048.
        comm = world.Dup()
        x = ht.ones(3, mesh=ht.ProcessMesh(range(world.size), comm=comm))
        comm.Free()
    assert float(x.sum()) == 3


def test_the_hosts_messages_are_left_alone(line, world):
    inboxes = [np.zeros(35, int), np.zeros(35, int)]
    waiting = [comm.Irecv(inbox) for comm, inbox in zip((world, line.comm), inboxes, strict=True)]
    assert_matches(ht.asarray(ARRAY).reshard([S1]), ARRAY)
    for comm, request in zip((world, line.comm), waiting, strict=True):
        comm.Send(np.full(35, 7), (world.rank + 1) % world.size)
        request.Wait()
    assert np.all(np.array(inboxes) == 7)


def test_the_default_mesh_is_per_thread(line, world):
    comms, found = [world.Dup(), world.Dup()], {}

    def work(k):
        mesh = ht.init_mesh(comm=comms[k])
        sums = {float((ht.arange(9.0)[::-1] + ht.full(9, k)).sum()) for _ in range(20)}
        found[k] = sums, ht.ones(1).mesh is mesh

    threads = [threading.Thread(target=work, args=(k,)) for k in range(2)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert found == {0: ({36}, True), 1: ({45}, True)}
    with ht.ProcessMesh([0]) as first:
        assert ht.ones(1).mesh is first
    assert ht.ones(1).device is line


def test_a_miss_never_communicates(mesh):
    old, new = (ht.DTensorSpec(mesh, [p] * mesh.ndim, (13, 17)) for p in (ht.Partial(), S1))
    if mesh.rank == 0:  # Alone, so any collective would hang.
        assert callable(mover(old, new)) and callable(mover(old, old.replace(partial=())))


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: ht.init_mesh((5, 7)), ValueError, "does not fit"),
        (lambda: ht.init_mesh((11, -1)), ValueError, "a multiple of 11"),
        (lambda: ht.init_mesh((-1, -1)), ValueError, "at most one -1"),
        (lambda: ht.init_mesh((1, -1), ["x", "x"]), ValueError, "distinct dim_names"),
        (lambda: ht.init_mesh(comm="world"), TypeError, "intracommunicator"),
        (lambda: ht.init_mesh(device="tpu"), ValueError, "unknown device 'tpu'"),
        (lambda: ht.ProcessMesh([0, 0]), ValueError, "distinct ranks"),
        (lambda: ht.ProcessMesh([99]), ValueError, "distinct ranks"),
        (lambda: ht.ProcessMesh([[0], [1, 2]]), ValueError, "rectangular"),
        (lambda: ht.ProcessMesh([]), ValueError, "non-empty"),
        (lambda: ht.init_mesh()["z"], ValueError, "unknown mesh axis"),
        (lambda: ht.zeros(3, mesh=[0, 1]), TypeError, "must be a ProcessMesh"),
    ],
)
def test_bad_meshes_name_their_cause(line, make, error, text):
    with pytest.raises(error, match=text):
        make()


@pytest.mark.mpi(min_size=2)
def test_both_ways_to_start_a_transfer_stop_at_a_fence(line):
    mine = ht.DTensorSpec(line, [S0], (line.size,)).tiling
    shifted = mine.replace(0, mine.splits[0].shifted(1))
    carry = transfer.Transfer(line, route(mine, shifted, periods={0: line.size}), "halo")
    source, target = np.zeros(1), np.zeros(1)
    for start in (lambda block: carry.start(block, target), carry.into(target)[0]):
        with fenced(sections(line, 0)[line.rank], "why"), pytest.raises(RuntimeError, match="why"):
            start(source)
