"""What calls cost on the stand-in GPU: waits, launches and pinned memory."""

import tracemalloc

import cupy
import numpy as np
import pytest

import hpctensor as ht
from hpctensor.core.snapshot import Snapshot
from hpctensor_kernels import cuda, indices
from hpctensor_kernels.portable import portable
from tests.support import emulator
from tests.support.cases import floats

pytestmark = pytest.mark.mpi
pretend = pytest.mark.standin


def cost(function, *counters):
    cuda.synchronize()
    before = [getattr(cupy.standin, name) for name in counters]
    function()
    return [getattr(cupy.standin, name) - old for name, old in zip(counters, before, strict=True)]


@pretend
@pytest.mark.parametrize(
    ("text", "waits", "launches"),
    [
        # A bad index raises at the call, which takes the one wait.
        ("v[i]", 1, 2),
        ("v[back]", 1, 4),
        ("F.embedding(i, a)", 1, 5),
        ("F.cross_entropy(a, classes, reduction='none')", 1, 5),
        ("rng.random(a.shape)", 0, 1),
        ("rng.random(a.shape, placements=[ht.Shard(1)])", 0, 1),
        ("F.dropout(a)", 0, 3),
        ("a % 0.3", 0, 1),
        ("2 // a", 0, 1),
        ("i**3", 0, 1),
    ],
)
def test_waits_and_launches(line, text, waits, launches):
    n = 32 * line.size
    names = {"a": floats(n, 8), "v": floats(n), "i": np.arange(n), "classes": np.arange(n) % 8}
    names = {name: ht.asarray(x) for name, x in (names | {"back": np.arange(-n, 0)}).items()}
    names |= {"ht": ht, "F": ht.nn.functional, "rng": ht.random.default_rng(0)}
    eval(text, names)
    found = cost(lambda: eval(text, names), "waits", "launches")
    shifted = text == "v[i]" and line.rank > 0  # Its block's start comes off the indices.
    assert found[0] == waits and found[1] <= launches + shifted


@pretend
@pytest.mark.one_rank
def test_many_indices_are_found_unchanged_in_one_wait(line):
    index = cupy.zeros(300_000, int)
    snapshot = Snapshot(index)
    assert cost(lambda: snapshot.matches(index), "waits") == [1]


@pytest.mark.one_rank
@pytest.mark.parametrize("size", [1, 700, 5000])
def test_indices_are_checked_as_on_the_host(line, size):
    survey, are_classes = (portable(f, cuda) for f in (indices.survey, indices.are_classes))
    for last in (0, 19, 20, 49, 50, -1, -41, -50, -51, -(2**63), 2**63 - 1):
        index = np.r_[np.full(size - 1, 10), last]
        index = index.reshape(-1, 10).T[::-1] if size > 1 else index
        found, expected = survey(cuda.bring(index), 50, 9, 20), indices.survey(index, 50, 9, 20)
        assert found[1:] == expected[1:] and np.array_equal(found.index.get(), expected.index)
        for ignored in (None, -1, 50, 2**70):
            right = last == ignored or 0 <= last < 50
            assert are_classes(cuda.bring(index), 50, ignored) == right
            assert indices.are_classes(index, 50, ignored) == right


@pretend
@pytest.mark.one_rank
@pytest.mark.parametrize("sanitizer", ["thread", "address"])
def test_the_check_of_indices_is_clean(line, sanitizer):
    with emulator.sanitized(sanitizer):
        assert portable(indices.survey, cuda)(cupy.arange(2100), 2100, 0, 2099)[1:] == (None, 1)


LARGE = np.arange(2.0**19).reshape(2, 512, 512)
VIEWS = [
    "a",
    "a.T",
    "a[:, ::-1]",
    "a[0, :, :511]",
    "a.astype('>f8')",
    "np.broadcast_to(a[0], a.shape)",
]


@pytest.mark.one_rank
@pytest.mark.parametrize("text", VIEWS)
def test_a_large_upload_is_packed_in_pieces(line, monkeypatch, text):
    monkeypatch.setattr(cuda, "_PIECE_BYTES", 100_000)
    array = eval(text, {"a": LARGE, "np": np})
    cuda.bring(array)  # Then CuPy's pool has a block, which the stand-in takes from the host too.
    tracemalloc.start()
    block = cuda.bring(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300_000 and block.dtype == float and np.array_equal(block.get(), array)
    assert block.flags.f_contiguous == array.flags.f_contiguous


@pretend
@pytest.mark.parametrize(
    "text",
    [
        "ht.asarray(a)",
        "ht.zeros(a.shape) + a",
        "ht.zeros(a.shape).__setitem__(..., a)",
        "ht.zeros(9)[a.astype(int) % 9]",
        "ht.asarray(a, mesh=mesh.on('cpu')).to_device('cuda')",
        "ht.triu_indices(a.size, m=1)",
        "ht.load(path)",
    ],
)
def test_a_large_upload_pins_no_copy(line, text, tmp_path, monkeypatch):
    path = line.comm.bcast(tmp_path / "a.npy")
    ht.save(path, ht.asarray(LARGE))
    monkeypatch.setattr(cuda.PINNED, "limit", 1 << 20)  # For messages.
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    names = {"ht": ht, "a": LARGE, "mesh": line, "path": path}
    assert cost(lambda: eval(text, names), "pinned")[0] <= 1 << 20
    assert cost(lambda: cupy.asarray(LARGE), "pinned")[0] >= LARGE.nbytes
