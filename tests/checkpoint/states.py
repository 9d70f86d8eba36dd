"""The state that ``version1`` holds, which was saved on a 2x2 mesh. Never change either."""

from pathlib import Path

import numpy as np

import hpctensor as ht
from tests.support.device import on_host

VERSION_1 = Path(__file__).with_name("version1")
#: Three sparse matrices, saved on two ranks.
VERSION_2 = Path(__file__).with_name("version2")
#: The ``bfloat16_state``, saved on two ranks.
VERSION_3 = Path(__file__).with_name("version3")
FIELD = np.arange(35.0).reshape(5, 7) / 3
BRAIN = (FIELD * 1e20).astype(ht.bfloat16)
PLAIN = {
    "numbers": [None, True, 1, 1.0, -0.0, 0.1, 2**53, -(7**40), complex(1, float("inf"))],
    "odd": (float("nan"), -float("inf"), b"\0\xff", "\ud83d\ude00", "é 数 😀", (), [], {}),
    "numpy": [np.float32(0.1), np.bool_(True), np.uint64(2**64 - 1), np.datetime64("2020-01-02")],
    "keys": {0: "int", "0": "text", "../../x": 1, "": 2, "array": 3, (1, "a"): 4, None: 5},
}
ARRAYS = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.array(["a", "数"]), np.array(1.5)]


def fixture_state(mesh):
    """Return the state, given a mesh with the axes x and y."""
    u = ht.asarray(FIELD, mesh=mesh)
    nested = ht.asarray(FIELD.astype("f2"), placements=ht.DistAttr(mesh, [None, ("y", "x")]))
    w = ht.shard_tensor(FIELD[0], mesh, [ht.Replicate()] * 2, requires_grad=True)
    return {"u": u, "more": [nested, w, u.max(), u], "plain": PLAIN, "arrays": ARRAYS}


def bfloat16_state():
    """Return bfloat16 in each form that a checkpoint holds."""
    tensor = ht.asarray(BRAIN)
    return {"tensor": tensor, "largest": tensor.max(), "array": BRAIN.T, "scalar": BRAIN[1, 1]}


def assert_is_fixture(state):
    """Check a loaded state, with its types. Collective."""
    nested, w, top, again = state["more"]
    assert list(state) == ["u", "more", "plain", "arrays"]
    assert repr(state["plain"]) == repr(PLAIN) and repr(state["arrays"]) == repr(ARRAYS)
    for t, array in [(state["u"], FIELD), (nested, FIELD.astype("f2")), (w, FIELD[0])]:
        np.testing.assert_array_equal(on_host(t.local), array[t.local_slices], strict=True)
        assert t.shape == array.shape and t.requires_grad == (t is w)
    assert type(top) is type(again.max()) and top.item() == FIELD.max() and again is state["u"]
