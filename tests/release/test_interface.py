"""Every name, call, flag and variable that a release offered is still there.

Each JSON file here is what ``python -m tests.support.interface`` printed on a release. They never change.
"""

import json
from pathlib import Path

import pytest

from tests.support import interface

RELEASES = sorted(Path(__file__).parent.glob("interface-*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def test_released_calls_still_fit(released):
    faults = {}
    for name, old in released.items():
        if "/" not in name:
            value = interface.look_up(name)
            faults[name] = old is not None and interface.breaks(old, interface.parameters(value))
    assert len(faults) > 1000
    assert {name: fault for name, fault in faults.items() if fault} == {}


def test_released_names_are_still_exported(released):
    exported = {name for name in released if name.rpartition(".")[0] in interface.MODULES}
    assert exported - set(interface.describe()) == set()


def test_released_flags_and_variables_are_still_read(released):
    now = interface.switches()
    missing = {name: set(old) - set(now[name]) for name, old in released.items() if "/" in name}
    assert missing and not any(missing.values()), missing


@pytest.mark.parametrize(
    ("old", "new", "fits"),
    [
        ("a b=1", "a b=1 c=2 :d=3", True),
        ("/a :k=1", "x k=1", True),
        ("a", "a=0 **options", True),
        ("a b", "b a", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a b=1", "a :b=1", False),
        ("a", "/a", False),
        ("a", "a b", False),
        ("a", "a :b", False),
        ("a :k=1", "a", False),
        ("a *rest", "a b=1 *rest", False),
        ("a **options", "a", False),
    ],
)
def test_what_counts_as_a_break(old, new, fits):
    assert (interface.breaks(old.split(), new.split()) is None) == fits
