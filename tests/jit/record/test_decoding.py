"""Small operators between products, as in decoding a token: jit neither records nor schedules them again."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.jit.record import cuts, trie
from tests.support.recording import reasons, replicated

pytestmark = pytest.mark.mpi
WEIGHT = np.random.default_rng(0).normal(size=(4, 4)) / 4


def test_a_log_that_is_always_cut_short_is_given_up_for_a_while(mesh, monkeypatch):
    def layers(x, w, own):
        for _ in range(20):
            x = (x * 0.5 + 1) @ w
            if own is not None:  # What one rank does alone must not change what the others record.
                float((own * 2 + 1)[0, 0])
        return x

    x, w = ht.asarray(np.arange(24.0).reshape(6, 4)), replicated(WEIGHT)
    for unrecorded, flushes in (512, 3), (10, 5):
        monkeypatch.setattr(cuts, "UNRECORDED", unrecorded)
        with ht.profile() as p:
            ht.jit(layers)(x, w, None)
        assert sum(reasons(p).values()) == flushes
        found = ht.jit(layers)(x, w, None if mesh.rank else w)
        np.testing.assert_allclose(found.numpy(), layers(x.numpy(), WEIGHT, None))


def test_a_growing_cache_is_not_scheduled_for_each_length(line, monkeypatch):
    state = {"keys": ht.zeros((3, 2, 4))}

    @ht.jit
    def append(key):
        state["keys"] = ht.concatenate([state["keys"], key * 2 + 1], 1)

    append(key := ht.ones((3, 1, 4)))
    monkeypatch.setattr(trie.Node, "lower", None)
    for _ in range(4):
        append(key)
    assert state["keys"][1, :, 0].tolist() == [0, 0, 3, 3, 3, 3, 3]
