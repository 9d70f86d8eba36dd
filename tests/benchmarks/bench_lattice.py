"""A periodic D3Q19 lattice Boltzmann step, written with roll, against lbmpy's generated kernels."""

import itertools
import sys

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import close, extra_peer, ours, row

N, OMEGA = 128, 1.25
VELOCITIES = [c for c in itertools.product((-1, 0, 1), repeat=3) if 0 in c]
WEIGHTS = [(1 / 3, 1 / 18, 1 / 36)[3 - c.count(0)] for c in VELOCITIES]


def populations():
    rng = np.random.default_rng(0)
    return (w * rng.uniform(0.9, 1.1, (N, N, N)) for w in WEIGHTS)


def dot(signs, arrays):
    return sum(s * a for s, a in zip(signs, arrays, strict=True) if s)


@ht.jit
def step(f):
    """Stream, then relax towards the equilibrium (BGK). ``f`` has an array for each velocity."""
    f = [ht.roll(fi, c, axis=(0, 1, 2)) for fi, c in zip(f, VELOCITIES, strict=True)]
    rho = sum(f)
    u = [dot(signs, f) / rho for signs in zip(*VELOCITIES, strict=True)]
    usq = 1.5 * (u[0] ** 2 + u[1] ** 2 + u[2] ** 2)
    new = []
    for fi, c, w in zip(f, VELOCITIES, WEIGHTS, strict=True):
        cu = 3 * dot(c, u)
        new.append(fi + OMEGA * (w * rho * (1 + cu + 0.5 * cu**2 - usq) - fi))
    return new


def with_roll():
    f = [ht.asarray(fi) for fi in populations()]

    def two_steps():
        for _ in range(2):
            f[:] = step(f)

    two_steps()
    return two_steps, [fi.local for fi in f]


def with_lbmpy(pattern):
    """The "pull" pattern streams into a second array, and "aa" in place, by two kernels in turn."""
    sys.modules["cupy"] = None  # If pystencils finds CuPy, it fails without a GPU.
    import lbmpy
    import pystencils as ps
    from lbmpy.advanced_streaming import utility as streaming
    from lbmpy.advanced_streaming.communication import LBMPeriodicityHandling

    stencil, in_place = lbmpy.LBStencil(lbmpy.Stencil.D3Q19), streaming.is_inplace(pattern)
    data = ps.create_data_handling((N, N, N), periodicity=True)
    source = data.add_array("source", 19, layout="fzyx", alignment=64)
    target = None if in_place else data.add_array("target", 19, layout="fzyx", alignment=64)
    config = ps.CreateKernelConfig(target=ps.Target.CurrentCPU)
    vectors = config.cpu.vectorize
    config.cpu.openmp.enable = vectors.enable = True
    vectors.assume_aligned = vectors.assume_inner_stride_one = True
    vectors.use_nontemporal_stores = not in_place

    def kernel(parity):
        method = lbmpy.LBMConfig(
            stencil=stencil,
            method=lbmpy.Method.SRT,
            relaxation_rate=OMEGA,
            compressible=True,
            zero_centered=False,
            continuous_equilibrium=False,
            streaming_pattern=pattern,
            timestep=parity,
        )
        tuning = lbmpy.LBMOptimisation(
            cse_global=True, symbolic_field=source, symbolic_temporary_field=target
        )
        return lbmpy.create_lb_function(lbm_config=method, lbm_optimisation=tuning, config=config)

    parities = streaming.get_timesteps(pattern)
    kernels = itertools.cycle([(parity, kernel(parity)) for parity in parities])
    fill_ghosts = LBMPeriodicityHandling(stencil, data, "source", pattern)

    def two_steps():
        for parity, function in itertools.islice(kernels, 2):
            fill_ghosts(parity.next())
            data.run_kernel(function)
            if not in_place:
                data.swap("source", "target")

    def views():
        """Yield each population where an even number of steps leaves it, in our order."""
        accesses = streaming.AccessPdfValues(stencil, pattern, parities[-1], "out").accs
        for c in VELOCITIES:
            access = accesses[stencil.index(c)]
            cells = (slice(1 + k, N + 1 + k) for k in streaming.numeric_offsets(access))
            yield data.cpu_arrays["source"][*cells, *streaming.numeric_index(access)]

    for view, values in zip(views(), populations(), strict=True):
        view[...] = values
    two_steps()
    return two_steps, list(views())


row(
    f"two jit D3Q19 steps, periodic with roll, {N}³ float64",
    ours(with_roll),
    extra_peer("lbmpy, two arrays", with_lbmpy, "pull", target=1.2),
    extra_peer("lbmpy, in place", with_lbmpy, "aa", target=1.2),
    check=close(rtol=1e-13),
)
