"""The heat step in two and three dims, eager and under jit, against hand-written code and JAX."""

import numba
import numpy as np

import hpctensor as ht
from hpctensor.examples import heat as example
from tests.benchmarks.harness import COMM, close, jax_peer, ours, peer, row
from tests.benchmarks.peers import jax_sharding

K, CHECKED_STEPS = 0.1, 3


def field(shape):
    return np.random.default_rng(0).random(shape)


def updated(u, k):
    """The new interior, for any library's arrays."""
    if u.ndim == 2:
        c = u[1:-1, 1:-1]
        return c + k * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * c)
    c = u[1:-1, 1:-1, 1:-1]
    planes = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return c + k * (planes + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:] - 6 * c)


def eager_step(u, v, k):
    v[(slice(1, -1),) * u.ndim] = updated(u, k)


def with_tensors(shape, update):
    pair = [ht.asarray(field(shape)) for _ in range(2)]

    def step():
        update(pair[0], pair[1], K)
        pair.reverse()

    for _ in range(CHECKED_STEPS):
        with ht.profile() as p:
            step()
    if update is not eager_step:
        (use,) = (use for name, use in p.operators.items() if name != "flush")
        assert (use.messages, use.bytes_sent) == (1, 8 * np.prod([n - 2 for n in shape[1:]]))
    return step, pair[0].local


class Plate:
    """The README's step as a method, which reads its time step from the object."""

    def __init__(self, dt):
        self.dt = dt

    @ht.jit
    def step(self, u, v):
        v[1:-1, 1:-1] = u[1:-1, 1:-1] + self.dt * (
            u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
        )


def with_method(shape):
    plate = Plate(K)
    return with_tensors(shape, lambda u, v, k: plate.step(u, v))


@numba.njit(nogil=True, error_model="numpy")
def heat_rows(u, v, k):
    for i in range(1, u.shape[0] - 1):
        above, here, below, out = u[i - 1], u[i], u[i + 1], v[i]
        for j in range(u.shape[1] - 2):  # Indices that can't be negative let this vectorise.
            c = here[j + 1]
            out[j + 1] = c + k * (above[j + 1] + below[j + 1] + here[j] + here[j + 2] - 4 * c)


@numba.njit(nogil=True, error_model="numpy")
def heat_planes(u, v, k):
    for i in range(1, u.shape[0] - 1):
        for j in range(1, u.shape[1] - 1):
            back, front, above, below = u[i - 1, j], u[i + 1, j], u[i, j - 1], u[i, j + 1]
            here, out = u[i, j], v[i, j]
            for m in range(u.shape[2] - 2):
                c = here[m + 1]
                planes = back[m + 1] + front[m + 1] + above[m + 1] + below[m + 1]
                out[m + 1] = c + k * (planes + here[m] + here[m + 2] - 6 * c)


def by_hand(shape, kernel, steps=1):
    """Each rank keeps one ghost row, and fills it by one Sendrecv with its only neighbour."""
    half, other = shape[0] // 2, 1 - COMM.rank
    block = field(shape)[half - 1 :] if COMM.rank else field(shape)[: half + 1]
    edge, ghost, owned = (1, 0, slice(1, None)) if COMM.rank else (-2, -1, slice(-1))
    pair = [block.copy(), block.copy()]

    def step():
        u, v = pair
        COMM.Sendrecv(u[edge], other, 0, u[ghost], other)
        kernel(u, v, K)
        pair.reverse()

    def several():
        for _ in range(steps):
            step()

    for _ in range(CHECKED_STEPS):
        several()
    return step if steps == 1 else several, pair[0][owned]


def scattered(u, v, k):
    return v.at[(slice(1, -1),) * u.ndim].set(updated(u, k))


def selected(u, v, k):
    from jax import numpy as jnp

    inside = jnp.pad(jnp.ones([n - 2 for n in u.shape], bool), 1)
    return jnp.where(inside, jnp.pad(updated(u, k), 1), u)


def with_halo(interior):
    """Update a device's own block, and then its row beside the other device's."""
    from jax import lax
    from jax import numpy as jnp

    def update(u, v, k):
        above, below = lax.ppermute(u[-1:], "x", [(0, 1)]), lax.ppermute(u[:1], "x", [(1, 0)])
        new, me = interior(u, v, k), lax.axis_index("x")
        for device, rows, window in [
            (1, slice(1), [above, u[:2]]),
            (0, slice(-1, None), [u[-2:], below]),
        ]:
            edge = (rows, *[slice(1, -1)] * (u.ndim - 1))
            values = jnp.where(me == device, updated(jnp.concatenate(window), k), u[edge])
            new = new.at[edge].set(values)
        return new

    return update


def with_jax(shape, update, by_block):
    """Of six forms under shard_map, ``scattered`` was the fastest in 2-D and ``selected`` in 3-D."""
    import jax

    sharding = jax_sharding("x")
    if by_block:
        specs = sharding.spec, sharding.spec, jax_sharding().spec
        update = jax.shard_map(
            with_halo(update), mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec
        )
    update = jax.jit(update, out_shardings=sharding, donate_argnums=1, keep_unused=True)
    pair = [jax.device_put(field(shape), sharding) for _ in range(2)]

    def step():
        pair[:] = update(*pair, K).block_until_ready(), pair[0]

    for _ in range(CHECKED_STEPS):
        step()
    return step, np.array(pair[0])


def jax_sides(shape, update):
    """The target is set against JAX at its best. Left to split the step itself, it is far slower."""
    check = close(rtol=1e-14)  # XLA fuses multiplications with additions.
    return [
        jax_peer(with_jax, shape, update, True, name="JAX, shard_map", target=0.5, check=check),
        jax_peer(with_jax, shape, scattered, False, name="JAX, jit alone", check=check),
    ]


SQUARE, CUBE, SMALL = (4096, 4096), (256, 256, 256), (256, 256)

row(
    "eager heat step, 4096² float64",
    ours(with_tensors, SQUARE, eager_step),
    peer("mpi4py + NumPy", by_hand, SQUARE, eager_step, target=1.0),
)
row(
    "jit heat step, 4096² float64",
    ours(with_tensors, SQUARE, example.step),
    peer("mpi4py + Numba", by_hand, SQUARE, heat_rows, target=1.05),
    *jax_sides(SQUARE, scattered),
    peer("mpi4py + NumPy", by_hand, SQUARE, eager_step),
)
row(
    "jit heat step, 256³ float64",
    ours(with_tensors, CUBE, ht.jit(eager_step)),
    peer("mpi4py + Numba", by_hand, CUBE, heat_planes, target=1.05),
    *jax_sides(CUBE, selected),
)
row(
    "jit heat step, 256² float64",
    ours(with_tensors, SMALL, example.step),
    peer("mpi4py + Numba", by_hand, SMALL, heat_rows, target=1.4),
)
row(
    "jit heat step as a method that reads self.dt, 256² float64",
    ours(with_method, SMALL),
    peer("mpi4py + Numba", by_hand, SMALL, heat_rows, target=2.2),
)
