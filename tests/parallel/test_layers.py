"""shard_layer gives the serial result, with the collectives that one would write by hand."""

import copy

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn
from hpctensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel

pytestmark = pytest.mark.mpi

R, S = ht.Replicate(), ht.Shard
X = np.sin(np.arange(3 * 5 * 8.0)).reshape(3, 5, 8)
MLP_PLAN = {"0": ColwiseParallel(-1), "2": RowwiseParallel(-1)}


def mlp():
    return nn.Sequential(nn.Linear(8, 11), nn.Tanh(), nn.Linear(11, 8)).double()


def compare(build, mesh, plan, placements, x=X, call=lambda model, x: model(x)):
    """Check a planned model against one rank's, and return its collectives forward and backward."""
    runs = []
    for where in (mesh.alone(), mesh):
        with where:
            ht.random.seed(1)
            model = build()
        if where is mesh:
            ht.shard_layer(model, mesh, plan)
        wanted = placements if where is mesh else [R]
        given = ht.shard_tensor(x, where, wanted, requires_grad=x.dtype.kind == "f")
        with ht.profile() as forward:
            y = call(model, given)
        seed = ht.shard_tensor(np.cos(np.arange(y.size)).reshape(y.shape), y.spec)
        with ht.profile() as backward:
            y.backward(seed)
        leaves = [leaf for leaf in (given, *model.parameters()) if leaf.requires_grad]
        assert all(leaf.grad.spec is leaf.spec for leaf in leaves)
        runs.append(np.hstack([t.numpy().ravel() for t in (y, *(x.grad for x in leaves))]))
    np.testing.assert_allclose(runs[1], runs[0], rtol=1e-11, atol=1e-12)
    return dict(forward.collectives), dict(backward.collectives)


def on(mesh, **counts):
    """One rank has no collectives."""
    return counts if mesh.size > 1 else {}


def test_an_mlp_takes_one_reduction_each_way(line):
    assert compare(mlp, line, MLP_PLAN, [R]) == (on(line, all_reduce=1),) * 2


def test_data_parallel_gradients_share_one_all_reduce(line):
    assert compare(mlp, line, None, [S(0)]) == ({}, on(line, all_reduce=1))


@pytest.mark.mpi(min_size=4)
def test_data_and_tensor_axes_add_their_collectives():
    mesh = ht.ProcessMesh([[0, 1], [2, 3]])
    if mesh.rank is not None:
        assert compare(mlp, mesh, MLP_PLAN, [S(0), R]) == ({"all_reduce": 1}, {"all_reduce": 2})


@pytest.mark.parametrize("norm", ["LayerNorm", "RMSNorm"])
def test_a_sequence_parallel_block_gathers_and_scatters(line, norm):
    def build():
        return nn.Sequential(getattr(nn, norm)(8), mlp(), nn.Dropout(0.3)).double()

    plan = {
        "[02]": SequenceParallel(0),
        "1.0": ColwiseParallel(0),
        "1.2": RowwiseParallel(0, output=S(1)),
    }
    forward, backward = compare(build, line, plan, [S(1)], call=lambda model, x: x + model(x))
    assert forward == on(line, all_gather=1, reduce_scatter=1)
    assert backward == on(line, all_gather=1, reduce_scatter=1, all_reduce=1)  # The norm's weights.


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@pytest.mark.parametrize("output", [R, S(0), S(-1)], ids=str)
def test_styles_take_any_input_layout(mesh, style, output):
    plan, ids = {"": style(-1, output=output)}, np.arange(15).reshape(3, 5) ** 2 % 7
    compare(lambda: nn.Linear(8, 3).double(), mesh, plan, None)
    compare(lambda: nn.Embedding(7, 3).double(), mesh, plan, None, ids)
    y = ht.shard_layer(nn.Linear(8, 3), mesh, plan)(ht.asarray(X))
    assert y.placements[-1] == (S(2) if output == S(-1) else output)


def test_a_split_vocabulary_takes_one_reduction_and_checks_its_indices(line):
    def build():
        return nn.Embedding(3, 4, padding_idx=1).double()

    plan, ids = {"": RowwiseParallel(0)}, np.array([[2, 0, 1], [2, 2, 0]])
    assert compare(build, line, plan, [R], ids) == (on(line, all_reduce=1), {})
    for bad in (-1, 3):
        with pytest.raises(IndexError, match=r"outside \[0, 3\)"):
            ht.shard_layer(build(), line, plan)(ht.asarray([0, bad]))


def attention():
    return nn.MultiheadAttention(8, 4, batch_first=True, dtype=float)


def attend(model, x):
    return model(x, x, x, need_weights=False, is_causal=True)[0]


def test_attention_is_split_by_heads_or_by_batch(line):
    plan = {"": ColwiseParallel(0, output=R)}
    forward, backward = compare(attention, line, plan, [R], call=attend)
    assert (forward, backward) == (on(line, all_reduce=1), on(line, all_reduce=1))
    plan = {"": ColwiseParallel(0, output=S(1))}
    forward, _ = compare(attention, line, plan, [S(1)], call=attend)
    assert forward == on(line, all_gather=1, reduce_scatter=1)
    assert compare(attention, line, None, [S(0)], call=attend) == ({}, on(line, all_reduce=1))


@pytest.mark.one_rank
def test_an_optimizer_that_holds_a_replaced_parameter_says_so(line):
    layers = nn.ModuleList([attention(), attention()])
    layers[1].in_proj_weight = layers[0].in_proj_weight
    optimizer = ht.optim.SGD(layers.parameters(), lr=0.1)
    ht.shard_layer(layers, line, {"0": ColwiseParallel(0)})
    assert layers[1].k_proj_weight is layers[0].k_proj_weight is not None
    with pytest.raises(RuntimeError, match="make the optimizer after shard_layer"):
        optimizer.step()


def test_multiple_of_keeps_heads_whole(line):
    layer = ht.shard_layer(nn.Linear(2, 15), line, {"": ColwiseParallel(0, multiple_of=3)})
    heads = len(np.array_split(range(5), line.size)[line.rank])
    assert (layer.weight.local.shape, layer.bias.local.shape) == ((3 * heads, 2), (3 * heads,))


def test_styles_on_two_axes_combine_and_a_later_one_replaces(mesh):
    layer = ht.shard_layer(nn.Linear(8, 6), mesh, {"": RowwiseParallel(0)})
    ht.shard_layer(layer, mesh, {"": ColwiseParallel(-1)})
    twin = copy.deepcopy(layer)
    assert twin.weight.placements == (S(1), S(0))[-mesh.ndim :]
    y = twin(ht.asarray(X))
    assert y.placements[-1] == S(2)
    np.testing.assert_allclose(y.numpy(), X @ layer.weight.numpy().T + layer.bias.numpy())


def tied():
    model = nn.ModuleDict({"table": nn.Embedding(7, 8), "head": nn.Linear(8, 7), "mlp": mlp()})
    model.head.weight = model.table.weight
    model.register_buffer("scale", np.arange(4.0))
    return model


def test_a_function_places_some_and_the_rest_is_replicated(line):
    mesh, seen = ht.ProcessMesh(np.arange(line.size)[None, ::-1], ["a", "b"]), []

    def shard_fn(name, layer, where):
        seen.append(name)
        if name == "head":
            layer.weight = nn.Parameter(layer.weight, mesh=where, placements=[R, S(0)])
        elif name == "mlp.0":
            layer.weight.place_([R, S(1)], where)

    model = tied()
    before = {name: x.numpy() for name, x in model.state_dict().items()}
    assert ht.shard_layer(model, mesh, shard_fn) is model
    assert seen == ["", "table", "head", "mlp", "mlp.0", "mlp.1", "mlp.2"]
    assert model.head.weight is model.table.weight
    split = {"table.weight": S(0), "head.weight": S(0), "mlp.0.weight": S(1)}
    for name, x in model.state_dict().items():
        assert (x.mesh, x.placements) == (mesh, (R, split.get(name, R)))
        np.testing.assert_array_equal(x.numpy(), before[name])


def test_input_fn_and_output_fn_surround_the_styles(line):
    model = ht.shard_layer(
        nn.Linear(8, 6),
        line,
        {"": ColwiseParallel(0, output=S(0))},
        lambda args, mesh: ht.shard_tensor(args[0] * 2, mesh),
        lambda result, mesh: (result.placements, result.numpy(), mesh),
    )
    placements, y, mesh = model(X)
    assert (placements, mesh) == ((S(0),), line)
    np.testing.assert_allclose(y, 2 * X @ model.weight.numpy().T + model.bias.numpy())


@pytest.mark.one_rank
@pytest.mark.parametrize(
    ("entry", "error", "text"),
    [
        ({"mlp.*.up": ColwiseParallel(0)}, ValueError, r"'mlp.\*.up' names no sublayer.*'mlp.2'"),
        ({"*0": ColwiseParallel(0)}, ValueError, "names no sublayer"),
        ({"mlp.*": RowwiseParallel(0)}, TypeError, "'mlp.1': RowwiseParallel splits .* not Tanh"),
        ({"head": SequenceParallel(0)}, TypeError, "not Linear"),
        ({"head": ColwiseParallel("z")}, ValueError, "unknown mesh axis 'z'"),
        ({"head": RowwiseParallel(0)}, ValueError, "'head': its weight is tied .* 'table'"),
        ({"t*": ColwiseParallel(0)}, ValueError, "two styles on one axis"),
        ({"mlp.0": ColwiseParallel(0, multiple_of=2)}, ValueError, "does not divide the extent 11"),
        ({"head": ColwiseParallel}, TypeError, "maps names to styles"),
    ],
)
def test_a_bad_plan_changes_nothing(line, entry, error, text):
    model = tied()
    with pytest.raises(error, match=text):
        ht.shard_layer(model, line, {"table": RowwiseParallel(0), **entry}, lambda args, mesh: args)
    assert all(parameter.placements == (R,) for parameter in model.parameters())
    assert not any(layer._pre_hooks or layer._hooks for layer in model.modules())


@pytest.mark.one_rank
def test_bad_arguments_are_refused(line):
    for args in [(len, line), (mlp(), "x"), (mlp(), line, MLP_PLAN["0"]), (mlp(), line, None, 3)]:
        with pytest.raises(TypeError, match="shard_layer"):
            ht.shard_layer(*args)
    for bad in [{"axis": line}, {"axis": 0, "output": [R]}, {"axis": 0, "multiple_of": 0}]:
        with pytest.raises((TypeError, ValueError), match=[*bad][-1]):
            ColwiseParallel(**bad)


@pytest.mark.parametrize(
    "index", [np.s_[1:4], np.s_[6:0:-2, ::-1], np.s_[None, 2], np.s_[:3, None]], ids=str
)
def test_slices_of_a_replicated_parameter_share_its_one_sum(mesh, index):
    def call(model, x):
        return x[..., None, :] * model.weight[index].reshape(-1, 8) + model.weight[0]

    for dim in (0, 2):
        placements = [S(dim), S(1)][: mesh.ndim]
        _, backward = compare(
            lambda: nn.Embedding(7, 8).double(), mesh, None, placements, call=call
        )
        assert backward == on(mesh, all_reduce=1)
