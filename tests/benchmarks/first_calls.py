"""The table of compile times: a first jitted call with an empty kernel cache, less a warm one's."""

import tempfile
from typing import NamedTuple

from numpy.random import default_rng

from tests.benchmarks import programs
from tests.benchmarks.timed_program import checked_run, run
from tests.programs import EXACT, PROGRAMS, Program, Size, polynomial

#: The seconds that an empty cache may add to any program's first step, and to two in particular.
TARGET, TIGHT_TARGETS = 2.0, {"heat": 0.2, "polynomial": 0.5}
#: A tight target is near the noise, so the median of several pairs of jobs counts.
TIGHT_PAIRS = 3


class Case(NamedTuple):
    program: Program
    variant: str
    size: Size
    target: float = TARGET

    @property
    def title(self):
        return f"first call: {self.program.name}, {self.variant}"


class Line(NamedTuple):
    """The seconds of both first calls, or else the reason that there are none."""

    case: Case
    cold: float = 0.0
    warm: float = 0.0
    reason: str = ""


def heat(np, n, steps, jit):
    @jit
    def step(u, v, k):
        v[1:-1, 1:-1] = u[1:-1, 1:-1] + k * (
            u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
        )

    u, v = (np.asarray(default_rng(0).random((n, n))) for _ in range(2))
    for _ in range(steps):
        step(u, v, 0.2)
        u, v = v, u
    return {"temperature": u}


def long_polynomial(*args):
    """The same series to degree 2,500. The job runs nothing else that the change could reach."""
    polynomial.COEFFICIENTS = [1 / (k + 1) for k in range(2500, -1, -1)]
    return polynomial.main(*args)


def cases():
    plate = Program("heat", heat, EXACT, test=Size(8, 2), small=Size(100, 2), large=Size(4096, 2))
    for program in [plate, *PROGRAMS]:
        for scale in programs.SCALES:
            n, steps = programs.size_of(program, scale)
            size = Size(n, min(steps, program.test.steps))  # Enough for a result worth checking.
            yield Case(program, scale, size, TIGHT_TARGETS.get(program.name, TARGET))
    named = {program.name: program for program in PROGRAMS}
    # The trips are ten times the small size's. No memory holds ten times its six levels.
    yield Case(named["adi"], "10x the trips", Size(982, 2))
    longer = named["polynomial"]._replace(main=long_polynomial)
    yield Case(longer, "10x the trips", Size(longer.small.n, 2))
    yield Case(named["multigrid"], "one level", Size(3, 2))
    yield Case(named["multigrid"], "10x the levels", Size(1025, 2))


def selected(words):
    return [case for case in cases() if all(word in case.title for word in words)]


def measure(case):
    """Run pairs of jobs. The first of a pair fills a new cache, and the second finds it warm."""
    program, _, size, target = case
    baseline, expected = run(program, size, "NumPy")
    if not expected:
        return Line(case, reason=baseline)
    lines = []
    for _ in range(TIGHT_PAIRS if target < TARGET else 1):
        with tempfile.TemporaryDirectory() as cache:
            pair = [checked_run(program, size, "jit", expected, cache) for _ in range(2)]
        if reasons := [times for times in pair if isinstance(times, str)]:
            return Line(case, reason=reasons[0])
        lines.append(Line(case, *(times.first for times in pair)))
    return sorted(lines, key=lambda line: line.cold - line.warm)[len(lines) // 2]
