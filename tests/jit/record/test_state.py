"""ht.jit beside Python state that changes, memory that it doesn't own, and gradients."""

import types

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Op, Plan
from tests.support.device import DEVICE
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("line")]

ONES = np.ones(3)


class Solver:
    """Adams-Bashforth, whose first step has no earlier slope, with a clock and a log."""

    def __init__(self):
        self.u, self.slope, self.time, self.log = ht.ones(3), None, 0.0, []

    def first_step_differs(self):
        slope = -self.u
        self.u = self.u + (slope if self.slope is None else 3 * slope - self.slope[0]) / 4
        self.slope = (slope,)

    def forgets(self):
        self.u, self.slope = (self.u, -self.u) if self.slope is None else (self.slope, None)

    def logs(self):
        self.log.append(-self.u)
        self.u = self.log[-1] + self.log[0]

    def ticks(self, dt):
        self.time += dt
        self.u += self.time


@pytest.mark.one_rank
@pytest.mark.parametrize(
    ("method", "args"),
    [
        (Solver.first_step_differs, ()),
        (Solver.forgets, ()),
        (Solver.logs, ()),
        (Solver.ticks, (0.5,)),
    ],
)
def test_state_that_a_call_changes_reaches_the_next(method, args):
    eager, recorded, jitted = Solver(), Solver(), ht.jit(method)
    for _ in range(4):
        method(eager, *args)
        jitted(recorded, *args)
        assert_matches(recorded.u, eager.u.numpy())
        assert (recorded.time, len(recorded.log)) == (eager.time, len(eager.log))


@pytest.mark.one_rank
def test_grown_lists_and_modules_that_a_callee_reads_are_looked_up_again():
    fields, settings = [ht.ones(3)], types.ModuleType("settings")
    settings.a, settings.b = ht.ones(3), ht.ones(3)
    last, other = ht.jit(lambda: -fields[-1]), lambda: settings.b
    both = ht.jit(lambda: settings.a + other())
    last(), both()
    fields.append(ht.full(3, 2.0))
    settings.b = ht.full(3, 2.0)
    assert_matches(last(), -2 * ONES)
    assert_matches(both(), 3 * ONES)


@pytest.mark.one_rank
@pytest.mark.skipif(DEVICE != "cpu", reason="CuPy has no read-only arrays")
def test_memory_that_must_not_change_is_refused():
    block = np.zeros(3)
    block.flags.writeable = False
    frozen = ht.from_local(block, spec=ht.asarray([0.0] * 3).spec)
    with pytest.raises(ValueError, match="read-only"):
        ht.jit(lambda x: x.__iadd__(x + 1))(frozen)


@pytest.mark.one_rank
def test_integers_wrap_and_views_as_another_dtype_see_bits():
    edge = np.array([2**63 - 1, -(2**63), 5])
    assert_matches(ht.jit(lambda x: x + 1 > x)(ht.asarray(edge)), edge + 1 > edge)

    @ht.jit
    def bits(x):
        view = x.view(np.int64)
        x += 1
        return view + 1

    assert_matches(bits(ht.ones(3)), (2 * ONES).view(np.int64) + 1)


def test_unused_results_stay_out_of_backward():
    pair = ht.jit(lambda x, y: (x * 2, ht.sqrt(x) + y))
    x, y = (ht.zeros(3).requires_grad_() for _ in range(2))
    pair(x, y)[0].backward()
    assert_matches(x.grad, 2 * ONES)
    assert y.grad is None
    with np.errstate(divide="ignore"):
        sum(pair(x, y)).backward()
    assert_matches(x.grad, np.inf * ONES)
    assert_matches(y.grad, ONES)


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, ht.jit, lambda f: lambda *args: ht.recompute(f, *args)],
    ids=["eager", "jit", "recompute"],
)
def test_an_array_may_be_refilled_before_backward(wrap):
    x, forcing = ht.ones(3).requires_grad_(), np.ones(3)
    y = wrap(lambda x, forcing: x * forcing)(x, forcing)
    forcing[:] = 5
    y.backward()
    assert_matches(x.grad, ONES)


@pytest.mark.one_rank
@pytest.mark.parametrize("wrap", [lambda f: f, ht.jit], ids=["eager", "jit"])
def test_a_second_derivative_through_a_closure(wrap):
    w = ht.ones(3).requires_grad_()
    slope = wrap(ht.grad(lambda x: (w * x).sum()))(ht.ones(3))
    assert_matches(slope, ONES)
    (slope + w).backward()
    assert_matches(w.grad, 2 * ONES)


@pytest.mark.one_rank
def test_a_derivative_may_use_constants():
    triple = Op("triple", lambda x: Plan(lambda block: 3 * block, x))
    triple.differentiate(x=lambda g: g * (3 * ONES))
    x = ht.ones(3).requires_grad_()
    ht.jit(lambda x: (apply(triple, x), -x))(x)[0].backward()
    assert_matches(x.grad, 3 * ONES)


@pytest.mark.one_rank
def test_recompute_may_be_the_first_to_call_a_jitted_function():
    x, cube = ht.ones(3).requires_grad_(), ht.jit(lambda x: x * x * x)
    ht.recompute(cube, x).backward()
    assert_matches(x.grad, 3 * ONES)


@pytest.mark.one_rank
def test_equal_objects_keep_their_own_tensors():
    class Field:
        def __init__(self, value):
            self.u = ht.full(3, value)

        __eq__, __hash__ = lambda self, other: True, lambda self: 0

    negate = ht.jit(lambda field: -field.u)
    for value in (1.0, 2.0):
        assert_matches(negate(Field(value)), -value * ONES)
