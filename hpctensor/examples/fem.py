"""Solve Poisson's equation on a disc by linear finite elements, on an unstructured mesh of triangles."""

import itertools
import time
from typing import Any

import numpy as np
from scipy.spatial import Delaunay

import hpctensor as ht
from hpctensor.examples import console
from hpctensor.scipy import sparse
from hpctensor.scipy.sparse import linalg


def triangulate(rings: int) -> tuple[Any, Any]:
    """Return the points of a mesh of the unit disc, and its triangles. The last ring is the boundary.

    This stands for a mesh generator, or a file: it is serial, and the same on every rank.
    """
    ring = np.repeat(np.arange(rings + 1), np.maximum(6 * np.arange(rings + 1), 1))
    angle = (
        2 * np.pi * (np.arange(len(ring)) - np.searchsorted(ring, ring)) / np.maximum(6 * ring, 1)
    )
    points = ring[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    points += np.random.default_rng(0).uniform(-0.2, 0.2, points.shape) * (ring < rings)[:, None]
    return points / rings, Delaunay(points).simplices


def solution(x: Any, y: Any) -> tuple[Any, Any]:
    """Return a function that is zero on the unit circle, and minus its Laplacian."""
    exact = (1 - x**2 - y**2) * ht.exp(x) * ht.cos(y)
    return exact, 4 * ht.exp(x) * ((1 + x) * ht.cos(y) - y * ht.sin(y))


def assemble(points: ht.DTensor, triangles: ht.DTensor) -> tuple[Any, Any]:
    """Return the stiffness and the mass matrix. Each rank makes the triplets of its own triangles."""
    corners = points[triangles]
    edges = ht.roll(corners, 1, axis=1) - ht.roll(corners, -1, axis=1)  # Opposite each corner.
    area = abs(edges[:, 0, 0] * edges[:, 1, 1] - edges[:, 0, 1] * edges[:, 1, 0])[:, None, None] / 2
    rows, columns = ht.repeat(triangles, 3, axis=1).ravel(), ht.tile(triangles, 3).ravel()
    values = ht.einsum("tik,tjk->tij", edges, edges) / (4 * area)
    triplets = sparse.coo_array((values.ravel(), (rows, columns)), shape=(len(points),) * 2)
    stiffness = triplets.tocsr()
    # The same places with other values: only those are sent.
    triplets.data = (area * (1 + np.eye(3)) / 12).ravel()
    return stiffness, triplets.tocsr()


def main() -> None:
    """Assemble and solve."""
    parser = console.Parser("fem", __doc__, plot=True)
    parser.add_argument("--rings", type=console.at_least(4), default=150, help="rings of points")
    parser.add_argument(
        "--preconditioner",
        choices=("jacobi", "block_ilu", "multigrid"),
        default="block_ilu",
        help="multigrid needs petsc4py",
    )
    args = parser.parse_args()

    mesh = ht.init_mesh(device=args.device)
    points, triangles = triangulate(args.rings)
    where, start = ht.asarray(points), time.perf_counter()
    stiffness, mass = assemble(where, ht.asarray(triangles))
    exact, source = solution(where[:, 0], where[:, 1])
    inner = slice(-6 * args.rings)
    A, b = stiffness[inner, inner], (mass @ source)[inner]
    assembled = time.perf_counter()

    try:
        M = getattr(linalg, args.preconditioner)(A)
    except ImportError as error:
        parser.error(str(error))
    u, iterations = ht.zeros_like(exact), itertools.count()
    u[inner], info = linalg.cg(A, b, rtol=1e-10, M=M, callback=lambda _: next(iterations))
    solved = time.perf_counter()

    ranks = f"{mesh.size} rank{'s' * (mesh.size > 1)}"
    ht.print0(f"{len(triangles):,} triangles, {len(b):,} unknowns, {A.nnz:,} entries, {ranks}")
    ht.print0(f"assembly: {assembled - start:.2f} s")
    ht.print0(
        f"{next(iterations)} iterations with {args.preconditioner}: {solved - assembled:.2f} s"
    )
    if args.plot and (values := u.numpy(root=0)) is not None:
        picture, axes = console.figure("-Δu = f by linear finite elements")
        picture.colorbar(axes.tripcolor(*points.T, triangles, values, shading="gouraud"), label="u")
        axes.triplot(*points.T, triangles, color="white", linewidth=min(6 / args.rings, 0.5))
        axes.set_aspect("equal", adjustable="datalim")
        picture.savefig(args.plot)
    # Linear elements converge with the square of their size.
    worst = float("inf") if info else float(abs(u - exact).max())
    console.check("error against the exact solution", worst, 5 / args.rings**2)


if __name__ == "__main__":
    main()
