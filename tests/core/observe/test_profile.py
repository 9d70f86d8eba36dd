"""A profile's table over all ranks, and its trace."""

import json
import time
from types import SimpleNamespace

import pytest

import hpctensor as ht
from hpctensor.comm.debug import profile_gather
from hpctensor.core.observe import profile

pytestmark = pytest.mark.mpi


def test_the_report_covers_ranks_that_ran_different_things(line, capsys):
    x, one = ht.zeros(8 * line.size), ht.asarray([1.0])
    with ht.profile() as p:
        for _ in range(3):
            x.sum()
        if line.rank == line.size - 1:
            ht.exp(one)
    text = p.report()
    if line.rank:
        assert text is None and not capsys.readouterr().out
    else:
        assert capsys.readouterr().out == text + "\n"
        rows = {row.split()[0]: row.split() for row in text.splitlines()}
        n, messages = line.size, 3 * line.size * (line.size > 1)
        assert rows["sum"][1].startswith("test_profile.py:")
        assert rows["sum"][2:4] == [str(n), "3"]
        assert rows["sum"][8:10] == [str(messages), str(8 * messages)]
        assert (rows["exp"][2], *rows["exp"][6:8]) == ("1", str(n - 1), f"{n:.2f}")
    assert "(1 more)" in (p.report(rows=1) or "(1 more)")
    assert "total" in (ht.profile().report() or "total")


def test_the_trace_is_bounded_and_its_clocks_are_aligned(line, tmp_path, monkeypatch):
    skewed = SimpleNamespace(perf_counter=lambda: time.perf_counter() - 1000 * line.rank)
    monkeypatch.setattr(profile, "time", skewed)
    monkeypatch.setattr(profile_gather, "time", skewed)
    x = ht.zeros(8)
    with ht.profile(max_events=4) as p:
        for _ in range(10):
            x.sum()
    p.save_trace(tmp_path / "a trace.json")
    assert p.operators["sum"].calls == 10
    if line.rank == 0:
        events = json.loads((tmp_path / "a trace.json").read_text())["traceEvents"]
        titles = [e["args"]["name"] for e in events if e["name"] == "process_name"]
        assert [title.split()[1] for title in titles] == list(map(str, range(line.size)))
        assert all("without its first 6 calls" in title for title in titles)
        spans = [e for e in events if e["ph"] == "X"]
        assert len(spans) == 4 * line.size == 4 * len({(e["pid"], e["tid"]) for e in spans})
        assert all(0 < e["ts"] < 100e6 and e["dur"] >= 0 and e["cat"] for e in spans)
        assert {e["args"]["bytes_sent"] for e in spans} == {8 * (line.size > 1)}


def test_errors_are_raised_on_every_rank(line, tmp_path):
    with pytest.raises(FileNotFoundError):
        ht.profile().save_trace(tmp_path / "missing" / "trace.json")
    with pytest.raises(ValueError, match="max_events"):
        ht.profile(max_events=-1)
    with pytest.raises(TypeError, match="ProcessMesh"):
        ht.profile().report(mesh=2)
