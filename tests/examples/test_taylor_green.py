"""The Taylor-Green example passes its own checks on every rank count, and can fail them."""

import sys

import pytest

import hpctensor as ht
from hpctensor.examples import taylor_green

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["taylor_green", "--size", "9", "--steps", "2"])
    yield
    ht.init_mesh()


@pytest.mark.square
def test_it_passes_its_checks(line, capsys):
    taylor_green.main()
    if line.rank == 0:
        printed = capsys.readouterr().out
        assert f"shape {(2, 2) if line.size == 4 else (line.size,)}" in printed
        assert "energy at t = 0.04: 0.12470" in printed  # Still close to exp(-6 t / Re) / 8.


def test_a_wrong_sign_is_caught(monkeypatch):
    fields = taylor_green.Flow.fields
    monkeypatch.setattr(taylor_green.Flow, "fields", lambda *a: [-x for x in fields(*a)])
    with pytest.raises(SystemExit):
        taylor_green.main()


def test_only_the_transforms_communicate(mesh):
    flow = taylor_green.Flow(12, 0.01)
    u = [ht.fft.rfftn(part) for part in taylor_green.vortex(flow)[0]]
    with ht.profile() as p:
        flow.slope(u)
    assert dict(p.collectives) == ({"all_to_all": 9 * mesh.ndim} if mesh.size > 1 else {})
