"""``hpctensor doctor``: reports how a job is set up, and how to fix what is wrong."""

import os
import textwrap
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal

from hpctensor.cli import gpus, survey
from hpctensor.cli.diagnosis import (
    Finding,
    by_node,
    counted,
    diagnose,
    launcher_refusal,
    library_findings,
    spans,
)
from hpctensor.cli.output import show
from hpctensor.comm.job import cray, failure
from hpctensor.comm.job.runtime import launched_rank, launched_size, running_mpi, unstarted_mpi
from hpctensor.comm.mesh import init_mesh
from hpctensor.core.observe.text import in_bytes

#: How many nodes, and ranks of each, are listed. All are checked.
_LISTED = 4
_WIDTH = 100

Row = tuple[str, str]


def run(*, strict: bool, device: str = "cpu") -> int:
    """Print the report once, and return the exit status."""
    try:
        # A fault of Cray's is reported as a finding below.
        with warnings.catch_warnings(action="ignore" if cray.prepare() else None):
            module = unstarted_mpi()
    except ImportError as error:
        return _give_up([("MPI", "; ".join(str(error.__cause__).splitlines()))], [_finding(error)])
    library = survey.library()
    if refusal := launcher_refusal(library, os.environ):
        return _give_up([_library_row(library)], [refusal, *library_findings(library)])
    if launched_rank() == 0:  # Shown now, because a library that can't start aborts or hangs.
        _show_rows([_library_row(library)])
    if not module.Is_initialized():
        module.Init_thread()
    try:
        running_mpi()
    except RuntimeError as error:
        return _give_up([], [_finding(error), *library_findings(library)])

    comm = init_mesh().comm
    ranks = survey.ranks(comm)
    links = survey.links(comm, ranks)
    findings = diagnose(library, ranks)
    if fault := next(filter(None, comm.allgather(cray.prepare())), ""):
        findings.append(_finding(fault, "warning"))
    if comm.rank == 0:  # Shown now, because an MPI that is wrongly handed GPU memory crashes.
        _show_rows(_rows(ranks, links))
    if device == "cuda":
        findings += gpus.examine(lambda *row: _show_rows([row] if comm.rank == 0 else []))
    if comm.rank == 0:
        _show_findings(findings)
    return int(comm.bcast(any(strict or finding.level == "error" for finding in findings)))


def _give_up(rows: list[Row], findings: list[Finding]) -> int:
    # The processes can't talk, and a launcher may kill all when one fails. So only the one that
    # reports fails.
    failure.stand_down()
    if launched_rank():
        return 0
    _show_rows(rows)
    _show_findings(findings)
    return 1


def _finding(error: Exception | str, level: Literal["error", "warning"] = "error") -> Finding:
    """The library's own errors state the problem in one sentence, and then the fix."""
    problem, _, fix = str(error).partition(". ")
    return Finding(level, f"{problem}.", fix)


def _library_row(library: survey.Library) -> Row:
    source = f", from the {library.wheel} wheel" if library.wheel else ""
    return "MPI", f"{library.name}{source}{f' ({library.path})' if library.path else ''}"


def _rows(ranks: list[survey.Rank], links: list[survey.Link]) -> Iterator[Row]:
    yield "software", ranks[0].software
    variable, size = launched_size()
    hint = "none: run this under mpirun or srun to check a parallel job"
    yield "launcher", f"{variable}={size}" if variable else hint if len(ranks) == 1 else "unknown"
    nodes = by_node(ranks)
    sizes = " or ".join(map(str, sorted({len(node) for node in nodes})))
    yield "job", f"{counted(len(ranks), 'rank')} on {counted(len(nodes), 'node')}, {sizes} a node"
    for node in nodes[:_LISTED]:
        first = node[0]
        gpus = ", ".join(f"{count} x {name}" for name, count in Counter(first.gpus).items())
        has = f"{counted(first.node_cores, 'core')}, {in_bytes(first.memory)}, {gpus or 'no GPU'}"
        yield "node", f"{first.host}: {counted(len(node), 'rank')}, {has}"
        for rank in node[:_LISTED]:
            yield "", _binding(rank)
        if node[_LISTED:]:
            yield "", f"and {counted(len(node) - _LISTED, 'more rank')}"
    if nodes[_LISTED:]:
        yield "node", f"and {len(nodes) - _LISTED} more"
    for link in links:
        speed = (
            f"latency {link.seconds * 1e6:.1f} us, bandwidth {link.bytes_per_second / 1e9:.2f} GB/s"
        )
        yield "between nodes" if link.remote else "in a node", f"{speed} (ranks 0 and {link.peer})"
    yield "kernel cache", ranks[0].cache
    settings = [f"{k}={v}" for k, v in sorted(os.environ.items()) if _is_setting(k)]
    yield "settings", " ".join(settings) or "none"


def _binding(rank: survey.Rank) -> str:
    bound = len(rank.cores) < rank.node_cores
    cores = (
        f"bound to core{'s' * (len(rank.cores) > 1)} {spans(rank.cores)}" if bound else "unbound"
    )
    threads = f"threads: {rank.kernel_threads} for kernels, {rank.blas_threads} for BLAS"
    gpus = "" if rank.visible_gpus is None else f"; CUDA_VISIBLE_DEVICES={rank.visible_gpus}"
    return f"rank {rank.rank}: {cores}; {threads}{gpus}"


def _is_setting(variable: str) -> bool:
    return variable.startswith(("HPCTENSOR_", "MPI4PY_")) or variable == "OMP_NUM_THREADS"


def _show_rows(rows: Iterable[Row]) -> None:
    for label, text in rows:
        show(f"{label:15}{text}")


def _show_findings(findings: list[Finding]) -> None:
    blocks = [f"{_wrapped(f'{f.level}:', f.problem)}\n{_wrapped('fix:', f.fix)}" for f in findings]
    show("\n" + ("\n\n".join(blocks) or "No problems found."))


def _wrapped(label: str, text: str) -> str:
    return textwrap.fill(
        f"{label:9}{text}",
        _WIDTH,
        subsequent_indent=" " * 9,
        break_long_words=False,
        break_on_hyphens=False,
    )
