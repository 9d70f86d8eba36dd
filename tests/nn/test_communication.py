"""What layers send: statistics, halos and one sum, and never their inputs."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import Replicate, Shard, nn
from hpctensor.nn import functional as F

pytestmark = pytest.mark.mpi(min_size=2)


def random(shape, placement):
    values = np.random.default_rng(0).normal(size=shape)
    return ht.shard_tensor(values, placements=[placement], requires_grad=True)


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (lambda x: F.softmax(x, 1), 2, 1),
        (lambda x: F.log_softmax(x, 1), 2, 1),
        (lambda x: F.layer_norm(x, 600), 2, 1),
        (lambda x: F.rms_norm(x, 600), 1, 1),
        (lambda x: F.batch_norm(x.T, None, None, training=True).T, 2, 1),
        (lambda x: F.cross_entropy(x, [0, 599, 300]), 2, 0),
    ],
)
def test_a_sharded_dim_exchanges_only_statistics(line, function, forward, backward):
    x = random((3, 600), Shard(1))
    with ht.profile() as there:
        y = function(x)
    with ht.profile() as back:
        y.backward()
    assert there.collectives == {"all_reduce": forward}
    assert back.collectives.total() == back.collectives["all_reduce"] == backward
    assert there.bytes_sent + back.bytes_sent <= 5 * 3 * 8
    assert not y.ndim or y.spec is x.spec


def test_a_column_then_row_parallel_mlp_sums_once_each_way(line):
    first, second = nn.Linear(4, 9, placements=[Shard(0)]), nn.Linear(9, 4, placements=[Shard(1)])
    mlp, x = nn.Sequential(first, nn.GELU(), second).double(), random((2, 3, 4), Replicate())
    with ht.profile() as p:
        mlp(x).reshard([Replicate()]).backward()
    assert p.collectives == {"all_reduce": 2}
    assert all(w.grad.local.flags.c_contiguous for w in mlp.parameters())


@pytest.mark.parametrize("heads", [12, 5])
def test_sharded_heads_communicate_only_to_sum_the_output(line, heads):
    layers = []
    for placement in Replicate(), Shard(0):
        ht.random.seed(0)
        layers.append(nn.MultiheadAttention(2 * heads, heads, dtype=float, placements=[placement]))
    whole, sharded = layers
    x = random((4, 2, 2 * heads), Replicate())
    with ht.profile() as p:
        y = sharded(x, x, x, need_weights=False, is_causal=True)[0].reshard([Replicate()])
    assert p.collectives == {"all_reduce": 1}
    expected = whole(x, x, x, attn_mask=~np.tri(4, dtype=bool))[0]
    np.testing.assert_allclose(y.numpy(), expected.numpy(), atol=1e-13)

    for source, target in (whole, sharded), (sharded, whole):
        nn.init.normal_(next(source.parameters()))
        target.load_state_dict(source.state_dict())
        np.testing.assert_allclose(*(m(x, x, x)[0].numpy() for m in layers), atol=1e-12)

    q = random((2, heads, 4, 3), Shard(1))
    with ht.profile() as p:
        F.scaled_dot_product_attention(q, q, q, is_causal=True).backward()
    assert not p.messages


def test_a_convolution_exchanges_one_halo(line):
    x, conv = random((1, 2, 40, 5), Shard(2)), nn.Conv2d(2, 2, 3, padding=1).double()
    with ht.profile() as p:
        y = conv(x)
    assert y.spec is x.spec and p.messages <= 2 and p.bytes_sent <= 2 * (2 * 5 * 8)
    assert F.interpolate(y, scale_factor=2).placements == x.placements
