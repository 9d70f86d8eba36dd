"""Runs the rows and prints them as a Markdown table. A missed target is marked; a wrong result fails."""

import importlib
import pkgutil
import sys

import hpctensor as ht
from tests import benchmarks
from tests.benchmarks.harness import COMM, ROWS, compare, duration

if COMM.size != 2:
    sys.exit("the benchmark runs on 2 ranks: use make bench")
ht.init_mesh()
for module in pkgutil.iter_modules(benchmarks.__path__):
    if module.name.startswith("bench_"):
        importlib.import_module(f"tests.benchmarks.{module.name}")

ht.print0("| work | baseline | ours | baseline's | ratio | target |\n|---|---|---|---|---|---|")
for work, baseline, target, prepare in ROWS:
    if all(word in work for word in sys.argv[1:]):
        ours, theirs, ratio = compare(*prepare())
        verdict = "" if target is None else f"{target}{' (missed)' * (ratio > target)}"
        ht.print0(
            f"| {work} | {baseline} | {duration(ours)} | {duration(theirs)} | {ratio:.2f} | {verdict} |"
        )
