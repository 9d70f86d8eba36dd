"""Initial value problems: SciPy's steps on a sharded state, failures, and gradients."""

import numpy as np
import pytest
import scipy.integrate

import hpctensor as ht
from hpctensor.scipy.integrate import ODEintWarning, odeint, odepack, solve_ivp

pytestmark = pytest.mark.mpi
START = np.random.default_rng(0).uniform(0.5, 1.5, 37)


def assert_close(ours, theirs, tolerance=1e-9):
    ours = ours.numpy() if isinstance(ours, ht.DTensor) else ours
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


def reaction(t, y, rate):
    return np.roll(y, 1) - y * rate + np.sin(9 * t)


def event(function, **attributes):
    vars(function).update(attributes)
    return function


@pytest.mark.parametrize(
    ("method", "start", "end", "options"),
    [
        ("RK23", START, -0.5, {"max_step": 0.1, "vectorized": True}),
        ("RK45", START * (1 + 1j), 1, {"first_step": 1, "t_eval": [0, 0.1, 0.11, 0.9]}),
        (scipy.integrate.DOP853, START, 1, {"atol": START * 1e-6}),
        (
            "Radau",
            START,
            0.1,
            {"jac": lambda t, y, rate: np.roll(np.eye(37), 1, 0) - 3 * np.eye(37)},
        ),
    ],
)
def test_the_steps_and_results_are_scipys(line, method, start, end, options):
    events = [
        event(lambda t, y, rate: np.sin(40 * t + 1), direction=-1),
        event(lambda t, y, rate: abs(y.sum() / start.sum() - 1) - 0.7, terminal=True),
    ]
    options = {**options, "args": (3,), "events": events, "dense_output": True}
    ours = solve_ivp(reaction, (0, end), ht.asarray(start), method, **options)
    theirs = scipy.integrate.solve_ivp(reaction, (0, end), start, method, **options)
    assert ours.keys() == theirs.keys() and ours.y.placements == (ht.Shard(0),)
    for name in ("nfev", "njev", "status", "message", "success"):
        assert ours[name] == theirs[name]
    times = np.array([0.3, 0.1, 0.2]) * end
    found = (
        [r.t, r.y, r.sol(times), r.sol(end / 4), *r.t_events, *r.y_events] for r in (ours, theirs)
    )
    for one, other in zip(*found, strict=True):
        assert_close(one, other)


@pytest.mark.parametrize("size", [3, 37])
def test_the_function_may_reuse_its_result_and_write_to_the_state(line, size):
    def pinned(t, y, out):
        y[0] = 2
        out[...] = -y
        return out

    theirs = scipy.integrate.solve_ivp(
        lambda t, y: pinned(t, y, 0 * y), (0, 1), START[:size].copy()
    )
    ours = solve_ivp(pinned, (0, 1), ht.asarray(START[:size]), args=[ht.empty(size)])
    assert_close(ours.y[:, 1:], theirs.y[:, 1:])


@pytest.mark.parametrize("kind", ["list", "buffer", "scalar"])
def test_the_function_may_return_other_things_than_tensors(line, kind):
    buffer = np.empty(37)
    function = {
        "list": lambda t, y: [y[-1] * 0 + t, *[t] * 36],
        "buffer": lambda t, y: np.multiply(t, 1, out=buffer),
        "scalar": lambda t, y: t,
    }[kind]
    made = ht.jit(lambda y: solve_ivp(function, (0, 1), y, first_step=1).y)(ht.asarray(START))
    assert_close(made[:, -1], START + 0.5)


@pytest.mark.mpi(min_size=2)
def test_a_step_is_a_kernel_for_each_stage_and_one_all_reduce(line):
    def counts(steps):
        y = ht.asarray(START)
        with ht.profile() as p:
            solve_ivp(lambda t, y: -y, (0, steps / 8), y, first_step=1 / 8, max_step=1 / 8)
        assert set(p.collectives) == {"all_reduce"}
        return np.array([p.collectives["all_reduce"], sum(u.calls for u in p.operators.values())])

    reductions, calls = counts(3) - counts(2)
    assert reductions == 1 and calls <= 6 + 6 + 4  # The function, the stages, and the rest.


def test_a_whole_state_is_sharded_as_the_derivative_is(line):
    rates = ht.asarray(START)
    made = solve_ivp(lambda t, y: -rates * y, (0, 0.1), np.ones(37))
    assert made.y.placements == (ht.Shard(0),)
    assert_close(made.y[:, -1], np.exp(-0.1 * START), 1e-6)


def test_one_rank_may_solve_a_problem_of_its_own(line):
    with ht.profile() as p:
        made = odeint(lambda y, t: -y * line.rank, [1.0], [0, 1])
    assert p.messages == 0
    assert_close(made[1], np.exp([-line.rank]), 1e-6)


@pytest.mark.mpi(min_size=2)
def test_solvers_that_drift_apart_raise_on_every_rank(line):
    with pytest.raises(RuntimeError, match="different steps on different ranks"):
        odeint(lambda y, t: [1.0 + line.rank], ht.ones(1), [0, 1])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_rank_reports_a_failure(line, monkeypatch):
    def spoilt(t, y):
        return ht.where(ht.arange(37) == 36, np.nan, y) if t > 1e9 else y

    made = solve_ivp(spoilt, (1e9, 1e9 + 1), ht.asarray(START))
    assert (made.status, made.success, made.y.shape) == (-1, False, (37, 1))
    assert made.message == scipy.integrate.OdeSolver.TOO_SMALL_STEP
    monkeypatch.setattr(odepack, "_JACOBIAN_SIZE", 0)
    with pytest.warns(ODEintWarning, match="error test failures"):
        states = odeint(spoilt, ht.asarray(START), [1e9, 1e9 + 1], tfirst=True)
    assert_close(states, np.stack([START, START * np.nan]))


def test_odeint_on_a_sharded_state(line):
    times, options = [0, 0.02, 0.1, 0.2], {"args": (3,), "tfirst": True, "tcrit": [0.1, 0.2]}
    with ht.profile() as p:
        ours, info = odeint(reaction, ht.asarray(START), times, full_output=True, **options)
    assert ours.placements == (ht.Shard(1),) and "all_gather" not in p.collectives
    assert_close(ours, scipy.integrate.odeint(reaction, START, times, **options), 1e-7)
    assert info["tcur"][1] == 0.1 and info["message"] == "Integration successful."


@pytest.mark.few_ranks
def test_stiffness_is_noticed_between_close_times(line):
    times, options = np.linspace(0, 1, 100), {"ml": 0, "mu": 0, "rtol": 1e-3, "atol": 1e-3}
    _, info = odeint(lambda y, t: -1e4 * y, ht.asarray(START), times, full_output=True, **options)
    assert info["mused"][-1] == 2 and info["nst"][-1] < 200  # RK45 would take 3,000 steps.


@pytest.mark.few_ranks
def test_a_stiff_problem_goes_to_lsoda_or_fails_aloud(line, monkeypatch):
    def stiff(y, t):
        return (1 - y) * 1e6

    options = {"ml": 0, "mu": 0, "rtol": 1e-3, "atol": 1e-3}
    monkeypatch.setattr(odepack, "_LSODA_STEPS", 5)
    monkeypatch.setattr(odepack, "_EXPLICIT_STEPS", 2)
    assert_close(odeint(stiff, ht.asarray(START), [0, 1], **options)[1], np.ones(37), 1e-3)
    monkeypatch.setattr(odepack, "_JACOBIAN_SIZE", 36)
    with pytest.warns(ODEintWarning, match=r"Excess work.*\(10 steps\).*stiff"):
        assert ht.isnan(odeint(stiff, ht.asarray(START), [0, 1], **options)[1]).all()


@pytest.mark.few_ranks
def test_gradients(line):
    rate, start = (ht.asarray(x).requires_grad_() for x in (0.7, START))
    made = solve_ivp(lambda t, y: -rate * y, (0, 1), start, t_eval=[0.5], rtol=1e-6)
    made.y.sum().backward()
    assert_close(start.grad, np.full(37, np.exp(-0.35)), 1e-5)
    assert_close(rate.grad, -0.5 * np.exp(-0.35) * START.sum(), 1e-5)
    # Only the function's result shows that this one needs a gradient.
    slope = ht.grad(lambda k: odeint(lambda y, t: [-k * y[0]], 1, [0, 0.1])[1, 0])(ht.asarray(0.7))
    assert_close(slope, -0.1 * np.exp(-0.07), 1e-7)
    with pytest.raises(NotImplementedError, match="gradient through BDF"):
        solve_ivp(lambda t, y: -rate * y, (0, 1), START, "BDF")
    with pytest.raises(NotImplementedError, match="times"):
        solve_ivp(lambda t, y: -y, (0, rate), START)


@pytest.mark.few_ranks
def test_the_gradient_follows_an_event_that_moves(line):
    height, landing = ht.asarray(2.0).requires_grad_(), event(lambda t, y: y[0], terminal=True)
    made = solve_ivp(lambda t, y: [y[1], -1], (0, 3), [height, 0], events=landing, first_step=3)
    made.y[1, -1].backward()  # The speed is -sqrt(2 * height).
    assert_close(height.grad, np.float64(-0.5), 1e-8)
