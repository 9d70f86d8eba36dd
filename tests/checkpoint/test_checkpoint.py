"""Checkpoints: exact round trips over layouts, the format, damage, and the manager."""

import collections
import json
import os
import shutil
import zlib

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.checkpoint import CheckpointError, Manager, manifest, writing
from hpctensor.io import tiles
from tests.checkpoint.states import FIELD, VERSION_1, VERSION_2, assert_is_fixture, fixture_state
from tests.support.device import on_host
from tests.support.files import contents, no_room_past, once, raises_everywhere, shared_folder
from tests.support.layouts import place, specs_for

pytestmark, one_rank = pytest.mark.mpi, pytest.mark.one_rank
R, S0, S1 = ht.Replicate(), ht.Shard(0), ht.Shard(1)


@pytest.fixture
def folder(tmp_path):
    return shared_folder(tmp_path) / "état 1"


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def file_of(folder, number=0):
    return next(folder.glob(f"arrays-*/{number}.npy"))


def rewrite(folder, change):
    """Edit a manifest, and give it the checksum that the docs describe."""
    body = json.loads((folder / "manifest.json").read_text())
    del body["crc32"]
    change(body)
    body["crc32"] = zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps(body))


def test_version_1_loads_and_is_still_what_is_written(mesh, folder):
    state = ht.checkpoint.load(VERSION_1)
    assert_is_fixture(state)
    u, (nested, w, *_) = state["u"], state["more"]
    assert u.placements == (S0, S1)[: mesh.ndim] and w.spec.is_replicated
    assert nested.spec.splits[1].axes == ((1, 0) if mesh.ndim == 2 else (0,))
    ht.checkpoint.save(folder, fixture_state(ht.init_mesh((-1, 1), ["x", "y"])))
    assert_is_fixture(ht.checkpoint.load(folder, mesh))
    old, new = manifest.read(VERSION_1), manifest.read(folder)
    for entry in old["arrays"] + new["arrays"]:
        entry.update(file=None, mesh=None)
    assert (old["arrays"], old["state"], 1) == (new["arrays"], new["state"], new["version"])


def test_version_2_loads(mesh):
    state = ht.checkpoint.load(VERSION_2)
    matrices = [state["triplets"], *state["compressed"]]
    kinds = [(type(matrix).__name__, matrix.nnz) for matrix in matrices]
    assert kinds == [("coo_array", 4), ("csr_array", 3), ("csc_matrix", 3)]
    for matrix in matrices:
        assert matrix.toarray().tolist() == [[0, 2, 0, 0, 0], [0] * 5, [-3, 0, 0, 5.5, 0]]


def test_files_and_checksums_do_not_depend_on_the_layout(mesh, folder, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 40)
    monkeypatch.setattr(writing, "ROUND_BYTES", 100)
    specs = specs_for(mesh, FIELD)
    partial = ht.DTensorSpec(mesh, [ht.Partial()] * mesh.ndim, FIELD.shape)
    ht.checkpoint.save(folder, [place(FIELD, spec) for spec in [*specs, partial]])
    for entry in ht.checkpoint.describe(folder)["arrays"].values():
        assert entry["crc32"] == zlib.crc32((folder / entry["file"]).read_bytes())
        assert np.array_equal(np.load(folder / entry["file"]), FIELD)
    for t, spec in zip(ht.checkpoint.load(folder), specs, strict=False):
        assert [s.axes for s in t.spec.splits] == [s.axes for s in spec.splits]
        assert np.array_equal(on_host(t.local), FIELD[t.local_slices])


def test_placements_can_be_chosen(line, folder):
    u = ht.asarray(FIELD)
    ht.checkpoint.save(folder, {"a": [u, u + 1], "b": u[0], "c": ht.zeros(()), "d": u[:0]})
    state = ht.checkpoint.load(folder, placements={"a": {1: [S1]}, "b": [R]})
    assert [t.placements for t in (*state["a"], state["b"])] == [(S0,), (S1,), (R,)]
    state = ht.checkpoint.load(folder, line, [ht.Shard(-1)])
    assert state["a"][0].placements == (S1,) and state["c"] == 0 and state["d"].shape == (0, 7)
    with raises_everywhere(ValueError, r"state\['b'\].*out of range"):
        ht.checkpoint.load(folder, line, [S1])
    with raises_everywhere(KeyError, r"state\['a'\]\[2\]"):
        ht.checkpoint.load(folder, line, {"a": {2: [R]}})


@pytest.mark.mpi(min_size=4)
def test_tensors_on_several_meshes(folder):
    mesh = ht.init_mesh((2, 2), ["x", "y"])
    meshes = [mesh["x"], mesh["y"], ht.ProcessMesh([3, 1])]
    ht.checkpoint.save(folder, [ht.asarray(FIELD, mesh=m, placements=[S1]) for m in meshes])
    assert all(np.array_equal(t.numpy(), FIELD) for t in ht.checkpoint.load(folder))
    with raises_everywhere(ValueError, r"state\[0\] differs between ranks"):
        ht.checkpoint.save(folder, [ht.full(4, mesh.coordinate[1], mesh=mesh["x"])])
    layouts = {i: ht.DistAttr(m, [0, None]) for i, m in enumerate(meshes)}
    for t, m in zip(ht.checkpoint.load(folder, placements=layouts), meshes, strict=True):
        assert t.mesh is m and np.array_equal(on_host(t.local), FIELD[t.local_slices])


@pytest.mark.mpi(min_size=2)
def test_state_that_differs_between_ranks_is_refused(line, folder):
    last = line.rank == line.size - 1
    for value in (last, np.array([last]), ht.zeros(2 + last), [0] * last):
        with raises_everywhere(ValueError, r"state\['b'\].* differs between ranks"):
            ht.checkpoint.save(folder, {"a": 1, "b": value})
    with raises_everywhere(TypeError, r"a set at state\[0\]"):
        ht.checkpoint.save(folder, [set() if last else 1])
    assert not contents(folder)


@one_rank
def test_what_cannot_be_saved_is_refused_by_its_place_before_any_write(line, folder):
    point, loop = collections.namedtuple("Point", "x")(1), []
    loop.append(loop)
    for value in (len, {1}, point, np.array([None]), np.ma.array([1]), {frozenset(): 1}, loop):
        with pytest.raises((TypeError, ValueError), match=r"state\['a'\]\[1\]"):
            ht.checkpoint.save(folder, {"u": ht.ones(3), "a": [0, value]})
    assert not folder.exists()
    ht.checkpoint.save(folder, collections.OrderedDict({9**9999: -(9**9999)}))
    assert ht.checkpoint.load(folder) == {9**9999: -(9**9999)}


def test_damage_is_refused_by_name(line, folder):
    text = folder / "manifest.json"
    outside = "arrays-0123456789abcdef/../../0.npy"
    for damage, match in [
        (lambda: flip(file_of(folder)), r"0\.npy, which holds state\['u'\].*checksum"),
        (lambda: flip(file_of(folder), 22), r"0\.npy.*checksum"),
        (lambda: flip(file_of(folder, 4)), r"state\['arrays'\]\[0\].*checksum"),
        (lambda: os.truncate(file_of(folder, 1), 130), r"1\.npy.*130 bytes"),
        (lambda: file_of(folder, 3).unlink(), r"3\.npy.*missing"),
        (lambda: os.truncate(text, 200), r"manifest\.json is damaged"),
        (lambda: text.write_text(text.read_text().replace("0.1", "0.2")), "json.*checksum"),
        (lambda: rewrite(folder, lambda m: m["arrays"][0].update(file=outside)), "its own"),
        (lambda: rewrite(folder, lambda m: m["arrays"][0].update(file="/0.npy")), "its own"),
        (lambda: rewrite(folder, lambda m: m.update(state={"array": 99})), "malformed"),
    ]:
        once(
            lambda damage=damage: (shutil.copytree(VERSION_1, folder, dirs_exist_ok=True), damage())
        )
        with raises_everywhere(CheckpointError, match):
            ht.checkpoint.load(folder)
    once(lambda: rewrite(folder, lambda m: m.update(version=4)))
    for call in (ht.checkpoint.load, lambda path: ht.checkpoint.save(path, 1)):
        with raises_everywhere(ValueError, "version 4.*upgrade"):
            call(folder)
    with raises_everywhere(FileNotFoundError, "No checkpoint"):
        ht.checkpoint.load(folder.parent)


def test_a_full_disk_leaves_the_previous_checkpoint(line, folder):
    ht.checkpoint.save(folder, {"u": ht.asarray(FIELD)})
    before = contents(folder)
    for big, rank in [(ht.ones(9999), line.size - 1), (np.ones(9999), 0), ("x" * 79999, 0)]:
        with raises_everywhere(OSError, "File too large"), no_room_past(70000, line.rank == rank):
            ht.checkpoint.save(folder, {"u": ht.zeros(5), "big": big})
        assert contents(folder) == before


@one_rank
def test_files_that_are_not_ours_stay(line, folder):
    manager = Manager(folder, keep=1)
    manager.save(1, ht.ones(3))
    first = manager.path(1)
    mine = [first / "0.npy", file_of(first).with_name("notes"), folder / "step-00000000"]
    mine += [folder / "manifest.json", folder / "step-1"]
    for path in mine:
        path.write_text("{}")
    manager.save(1, ht.ones(4))
    manager.save(2, ht.ones(5))
    with pytest.raises(FileExistsError, match="not replaced"):
        ht.checkpoint.save(folder, 1)
    assert manager.steps() == [2] and all(path.read_text() == "{}" for path in mine)
    assert len(list(folder.rglob("arrays-*/*.npy"))) == 1


def test_the_manager_keeps_the_last_and_resumes_from_the_newest_good_one(line, folder):
    manager = Manager(folder, keep=2)
    assert manager.restore() is None
    for step in (0, 9, 10):
        manager.save(step, {"u": ht.full(5, step)})
    assert once(lambda: sorted(os.listdir(folder))) == ["step-00000009", "step-00000010"]
    once(lambda: (flip(file_of(manager.path(10))), manager.path(11).mkdir()))
    with pytest.warns(UserWarning, match=r"from step 9.*step-00000010.*checksum"):
        step, state = manager.restore(placements=[R])
    assert step == 9 and state["u"].local.tolist() == [9] * 5
    manager.save(12, state)  # The damaged one doesn't count towards those that are kept.
    assert manager.steps() == [9, 10, 12] and not manager.path(11).exists()
    once(lambda: [flip(file_of(manager.path(step))) for step in (9, 12)])
    with raises_everywhere(CheckpointError, "every checkpoint"):
        manager.restore()
    Manager(folder, keep=1).save(3, None)  # Nor do later steps push out the one just saved.
    with pytest.warns(UserWarning, match="from step 3"):
        assert manager.restore() == (3, None)
    for call in (lambda: Manager(folder, keep=0), lambda: manager.save(-1, None)):
        with pytest.raises(ValueError, match="must"):
            call()


def test_checkpoints_that_lost_their_manifests_are_reported_and_kept(line, folder):
    manager = Manager(folder, keep=2)
    for step in (1, 2):
        manager.save(step, {"u": ht.full(5, step)})
    once(lambda: (manager.path(2) / "manifest.json").unlink())
    with pytest.warns(UserWarning, match="from step 1: .*step-00000002 has no manifest.json"):
        assert manager.restore()[0] == 1
    once(lambda: (manager.path(1) / "manifest.json").unlink())
    before = contents(folder).items()
    with pytest.warns(UserWarning, match="nothing is restored: .*00002 has no.*00001 has no"):
        assert manager.restore() is None
    for step in (1, 1, 3, 4, 5):
        manager.save(step, {"u": ht.zeros(5)})
    assert manager.steps() == [4, 5] and before <= contents(folder).items()
    with pytest.warns(UserWarning, match="is one checkpoint"):
        assert Manager(manager.path(5)).restore() is None


def test_a_write_that_the_disk_loses_removes_nothing(line, folder, monkeypatch):
    manager, pwrite = Manager(folder, keep=1), os.pwrite
    manager.save(1, [ht.ones(8)])
    before = contents(manager.path(1))
    if line.rank == line.size - 1:
        monkeypatch.setattr(os, "pwrite", lambda file, data, at: pwrite(file, bytes(len(data)), at))
    for step in (1, 2):
        with raises_everywhere(OSError, r"disk doesn't hold what was written of state\[0\]"):
            manager.save(step, [ht.ones(8)])
    assert manager.steps() == [1] and contents(manager.path(1)) == before


@pytest.mark.mpi(min_size=2)
def test_more_arrays_take_no_more_collectives(mesh, folder):
    def counts(copies):
        specs = specs_for(mesh, FIELD) * copies
        state = [[place(FIELD, spec), FIELD.copy(), ht.ones(3).sum()] for spec in specs]
        with ht.profile() as saving:
            ht.checkpoint.save(folder, state)
        with ht.profile() as loading:
            ht.checkpoint.load(folder)
            ht.checkpoint.load(folder, into=state)
        return saving.collectives, loading.collectives

    few = counts(1)
    assert all(few) and counts(4) == few


def test_training_resumes_with_the_same_bits(line, folder):
    def start(seed):
        ht.random.seed(seed)
        model = ht.nn.Sequential(ht.nn.Linear(3, 4), ht.nn.Linear(4, 1))
        optimizer = ht.optim.Adam(model.parameters(), lr=0.1)
        schedule = ht.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def train(model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            (model(ht.random.random((5, 3)).astype("f4")) ** 2).mean().backward()
            optimizer.step()
            schedule.step()
        return [p.tolist() for p in model.parameters()]

    parts = start(0)
    early = train(**parts)
    state = {name: part.state_dict() for name, part in parts.items()}
    ht.checkpoint.save(folder, {**state, "random": ht.random.get_state()})
    late = train(**parts)
    parts, state = start(1), ht.checkpoint.load(folder)
    ht.random.set_state(state["random"])
    for name, part in parts.items():
        part.load_state_dict(state[name])
    assert train(**parts) == late != early
