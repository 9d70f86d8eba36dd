"""Declaring, verifying and running skip connections outside a Pipe."""

import copy

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn
from hpctensor.pipeline import Namespace, pop, skippable, stash, verify_skippables
from tests.pipeline.models import Down, Up, batch


def layer(stashes="", pops="", commands=None):
    """A skippable layer whose names are letters. By default it does what it declares."""

    @skippable(stash=list(stashes), pop=list(pops))
    class Layer(nn.Module):
        def forward(self, x):
            usual = [*map(pop, pops), *(stash(name, x) for name in stashes)]
            for command in usual if commands is None else commands:
                x += (yield command) or 0
            return x + 1

    return Layer()


A, B = Namespace(), Namespace()


@pytest.mark.parametrize(
    ("layers", "faults"),
    [
        ([layer("a"), nn.Identity(), layer("b", "a"), layer("", "b")], []),
        ([layer("a", "a")], ["'0' declared 'a' both as stashable and as poppable"]),
        ([layer("a"), layer("a"), layer("", "a")], ["'1' redeclared 'a' as stashable"]),
        ([layer("a"), layer("", "a"), layer("", "a")], ["'2' redeclared 'a' as poppable"]),
        ([layer("", "a")], ["'0' declared 'a' as poppable, but it was not stashed"]),
        ([layer("ab"), layer("", "b")], ["'0' declared 'a' as stashable, but no layer pops it"]),
        (
            [layer("a"), layer("", "a")] * 2,
            ["'2' redeclared 'a' as st", "'3' redeclared 'a' as po"],
        ),
        ([x.isolate(space) for space in (A, B) for x in (layer("a"), layer("", "a"))], []),
        ([layer("ab").isolate(A, only=["a"]), layer("", "b"), layer("", "a").isolate(A)], []),
        (
            [layer("a").isolate(A), layer("", "a").isolate(B)],
            ["'1' declared 'a' as p", "'0' declared"],
        ),
        ([nn.Sequential(nn.Identity(), layer("ab")), layer("", "a")], ["'0.1' declared 'b'"]),
        ([nn.ModuleList([layer("", "a"), layer("ab")]), layer("", "b")], []),
    ],
)
def test_verification_lists_every_fault(layers, faults):
    try:
        verify_skippables(nn.Sequential(*layers))
        found = []
    except TypeError as error:
        found = [line.strip() for line in str(error).splitlines()[1:]]
    assert len(found) == len(faults) and all(map(str.startswith, found, faults)), found


def test_a_model_runs_by_itself_and_as_a_copy():
    model = nn.Sequential(
        layer("a").isolate(A), layer("a"), layer("", "a"), layer("", "a").isolate(A)
    )
    assert model(10) == copy.deepcopy(model)(10) == 10 + 4 + 11 + 10


@pytest.mark.parametrize(
    ("faulty", "error", "text"),
    [
        (layer(commands=[stash("z", 1)]), RuntimeError, "has not declared 'z'"),
        (layer("z", commands=[pop("z")]), RuntimeError, r"not declared 'z' in skippable\(pop"),
        (layer("y", "z", commands=[]), RuntimeError, "will stash 'y' and pop 'z', but did not"),
        (layer("y", commands=[stash("y", 1)] * 2), RuntimeError, "only once"),
        (layer("", "z"), RuntimeError, "no layer has stashed"),
        (layer(commands=[3]), TypeError, "yield only"),
    ],
)
def test_a_layer_must_do_what_it_declares(faulty, error, text):
    with pytest.raises(error, match=text):
        faulty(0)


def test_bad_declarations():
    for call, error, text in [
        (lambda: skippable(stash="name"), TypeError, "list of names"),
        (lambda: skippable()(int), TypeError, "subclass of nn.Module"),
        (lambda: layer("a").isolate("space"), TypeError, "takes a Namespace"),
        (lambda: layer("a").isolate(A, only=["b"]), ValueError, "has not declared 'b'"),
        (lambda: verify_skippables(layer()), TypeError, "takes a Sequential"),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.mpi
@pytest.mark.one_rank
def test_skips_under_recompute_and_jit(line):
    down, up, x = Down().eval(), Up(), ht.asarray(batch(3)[0])
    found = []
    for run in (
        lambda x: up(down(x)),
        lambda x: ht.recompute(up, ht.recompute(down, x)),
        ht.jit(lambda x: up(down(x))),
        lambda x: ht.jit(up)(ht.jit(down)(x)),
    ):
        found.append(ht.grad(run(x).sum(), down.linear.weight)[0].numpy())
        np.testing.assert_allclose(found[-1], found[0])
        with pytest.raises(RuntimeError, match="no layer has stashed"):
            up(x)
