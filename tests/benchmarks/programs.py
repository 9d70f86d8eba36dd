"""The table of whole programs on two ranks, eager and under jit, against serial NumPy."""

import tempfile
from statistics import geometric_mean
from typing import NamedTuple

from tests.benchmarks import driver
from tests.benchmarks.timed_program import Times, checked_run, run
from tests.programs import PROGRAMS, Program, Size

#: The most that our time may be of NumPy's: in the geometric mean, and for any program.
TARGETS = {
    ("jit", "small"): (0.5, 1.5),
    ("jit", "large"): (1 / 8, 0.67),
    ("eager", "large"): (0.55, 1.5),
}
FORMS, SCALES = ("eager", "jit"), ("small", "large")


class Case(NamedTuple):
    program: Program
    scale: str
    forms: list[str]


class Line(NamedTuple):
    """A form that was not run has an empty string for its times."""

    program: str
    scale: str
    n: int
    numpy: Times | str
    eager: Times | str = ""
    jit: Times | str = ""


def size_of(program, scale):
    """The 1-D stencil names no large size, and gets as many elements as the others."""
    return getattr(program, scale) or Size(1 << 22, 21)


def title(program, scale, form):
    return f"programs: {program.name}, {scale}, {form}"


def selected(words):
    """Yield the programs and sizes, with the forms whose title has all the words."""
    for program in PROGRAMS:
        for scale in SCALES:
            if forms := [f for f in FORMS if all(w in title(program, scale, f) for w in words)]:
                yield Case(program, scale, forms)


def measure(program, scale, forms):
    size = size_of(program, scale)
    baseline, expected = run(program, size, "NumPy")
    with tempfile.TemporaryDirectory() as empty:
        caches = {"eager": None, "jit": empty}
        runs = {f: checked_run(program, size, f, expected, caches[f]) for f in forms if expected}
    return Line(program.name, scale, size.n, baseline, **runs)


def summary(lines):
    """Yield the geometric mean and the worst ratio of each size at which every program has times."""
    for (form, scale), (mean_target, worst_target) in TARGETS.items():
        timed = [x for x in lines if x.scale == scale and isinstance(getattr(x, form), Times)]
        if len(timed) < len(PROGRAMS):
            continue
        steps = {line.program: (getattr(line, form).step, line.numpy.step) for line in timed}
        worst = max(steps, key=lambda name: steps[name][0] / steps[name][1])
        for what, (ours, theirs), target in [
            ("geometric mean", map(geometric_mean, zip(*steps.values(), strict=True)), mean_target),
            (f"maximum ({worst})", steps[worst], worst_target),
        ]:
            how = "under jit" if form == "jit" else "without jit"
            work = f"{len(timed)} programs {how}, {scale}: {what}"
            yield driver.Line(work, "serial NumPy", ours, theirs, ours / theirs, target)
