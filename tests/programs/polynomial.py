"""A series of degree 250 by Horner's rule, which is 500 operators, on ``steps`` sets of points."""

from numpy.random import default_rng

#: Those of ``-log(1 - x) / x``, from the highest power down.
COEFFICIENTS = [1 / (k + 1) for k in range(250, -1, -1)]


def main(np, n, steps, jit=lambda f: f):
    @jit
    def evaluate(x):
        y = COEFFICIENTS[0]
        for c in COEFFICIENTS[1:]:
            y = y * x + c
        return y

    x = np.asarray(default_rng(6).uniform(-1, 1, n))
    total = np.zeros(n)
    for k in range(steps):
        total += evaluate(x * ((k + 1) / steps))
    return {"mean": total / steps}
