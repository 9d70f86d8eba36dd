"""The statements of a time loop take few Python calls, and give what the general paths do."""

import numpy as np
import pytest

import hpctensor as ht
from tests.support.calls import python_calls
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("line")]

#: A statement, and the most calls that it may take on one rank, eagerly and in a jitted function.
STATEMENTS = [
    ("r = x[1:-1, 1:-1]", 1, 1),
    ("r = x[1:][:, 2]", 9, 9),
    ("r = x.T", 1, 1),
    ("r = x + y", 1, 3),
    ("r = 2.0 * x", 1, 3),
    ("r = x * s", 1, 5),
    ("r = s * s", 1, 6),
    ("r = x**2", 4, 6),
    ("r = np.sqrt(x)", 2, 4),
    ("r = (x + y)[1:]", 4, 5),
    ("r = x[3, 4]", 14, 17),
    ("r = x.sum(axis=1)", 12, 11),
    ("r = x.max(1)", 12, 11),
    ("r = t * t", 20, 21),
    ("r = g + y", 25, 24),
    ("r = g * g", 41, 40),
    ("r = g[1:]", 1, 1),
    ("r = np.zeros_like(x)", 25, 25),
    ("x += y", 2, 13),
    ("x[1:-1] += 1.0", 6, 21),
    ("x[:, 0] = 0.0", 3, 16),
    ("x[:, 0] = v", 4, 15),
    ("x[1:] = x[:-1]", 5, 16),
    ("v[::-1] = v", 7, 18),
    ("x[3, 4] = s", 6, 20),
]


def compiled(statement, module):
    scope = {"np": module}
    exec(f"def f(x, y, v, s, t, g):\n r = None\n {statement}\n return r", scope)
    return scope["f"]


def operands(module):
    x = module.asarray(np.arange(35.0).reshape(5, 7))
    tracked = (x + 1).requires_grad_() if module is ht else x + 1
    return x, x * x, module.arange(5.0), x.max(), (x + 2).T, tracked


@pytest.mark.one_rank
@pytest.mark.parametrize(("statement", "eager", "jitted"), STATEMENTS)
def test_calls_are_few(line, statement, eager, jitted):
    if line.device != "cpu":
        pytest.skip("each launch on a GPU takes more calls")
    given = operands(ht)
    _ = given[0].T + 1  # Having been transposed must not slow a tensor.
    assert python_calls(compiled(statement, ht), *given) - 1 <= eager
    counts = []
    ht.jit(lambda: counts.append(python_calls(compiled(statement, ht), *given)))()
    ht.jit(lambda: counts.append(python_calls(compiled(statement, ht), *given)))()
    assert counts[1] - 1 <= jitted


@pytest.mark.parametrize("statement", [row[0] for row in STATEMENTS])
def test_a_repeated_statement_equals_numpy(statement):
    ours, theirs = operands(ht), operands(np)
    for _ in range(3):
        result, expected = compiled(statement, ht)(*ours), compiled(statement, np)(*theirs)
        assert_matches(ours, theirs, exact=True)
        if expected is not None:
            assert_matches(result, expected, exact=True)
            assert result.strides == expected.strides


def test_a_warm_path_still_refuses_what_the_general_one_does():
    x, fixed = ht.zeros((4, 4), np.int8), ht.broadcast_to(ht.zeros((4, 4), np.int8), (4, 4))
    for _ in range(2):
        x += 1
        x[1:] = 1
    with pytest.raises(ValueError, match="read-only"):
        fixed += 1
    with pytest.raises(ValueError, match="read-only"):
        fixed[1:] = 1
    with pytest.raises(OverflowError):
        x[1:] = 300
    with pytest.raises(OverflowError):
        x += 300
    with pytest.raises(TypeError):
        x[1.0:] = 1


def test_results_of_transposed_operands_keep_numpys_order():
    x, a = ht.ones((4, 4), placements=[ht.Replicate()]), np.ones((4, 4))
    for function in (lambda x: x + x, lambda x: -x, lambda x: x * 2, lambda x: np.where(x, x, x)):
        for _ in range(2):
            assert function(x).strides == function(a).strides
            assert function(x.T).strides == function(x.T).local.strides == function(a.T).strides
