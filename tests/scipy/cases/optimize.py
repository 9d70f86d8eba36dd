"""Minimisation, and Rosenbrock's function. While its first trials succeed, L-BFGS-B takes SciPy's steps."""

from tests.support.cases import case, floats, ints

X, P = floats(5), floats(5)
BOWL = "lambda x: (((x - b) ** 2).sum() / 2, x - b)"

CASES = [
    case("sp.optimize.rosen(a), sp.optimize.rosen_der(a), sp.optimize.rosen_hess_prod(a, b)", X, P),
    case("sp.optimize.rosen_hess(a * 1.0), sp.optimize.rosen(a)", ints(3)),
    case(f"sp.optimize.minimize({BOWL}, a, jac=True, bounds=sp.optimize.Bounds(a - 1, 3)).x", X, P),
    case(f"sp.optimize.minimize({BOWL}, a, jac=True, bounds=[(0, 1)] * 4)", X, P, raises=ValueError),
    case(f"sp.optimize.minimize({BOWL}, a, jac=True, bounds=sp.optimize.Bounds(a, b))", X, P, raises=ValueError),
    case("sp.optimize.minimize(lambda x: x * x, a)", X, raises=ValueError),
    case("sp.optimize.minimize(sp.optimize.rosen, a, method='Euler')", X, raises=ValueError),
]  # fmt: skip
