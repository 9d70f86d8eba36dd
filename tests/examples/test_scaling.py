"""The scaling example's table, on a number of ranks that doubling doesn't reach."""

import csv

import pytest

from tests.support.jobs import launch, succeeds

SMALL = ("--heat", 32, "--fft", 8, "--matmul", 16, "--seconds", 0.001)


def test_the_table_has_every_count_and_its_efficiency(tmp_path):
    table = tmp_path / "table.csv"
    output = succeeds(launch(3, "-m", "hpctensor.examples.scaling", *SMALL, "--table", table))
    assert output.count("largest relative error") == output.count("efficiency") == 1
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert len(rows) == 18
    for scaling, sides in [("strong", [32, 32, 32]), ("weak", [32, 45, 55])]:
        heat = [r for r in rows if (r["scaling"], r["work"]) == (scaling, "heat")]
        assert [(int(r["ranks"]), int(r["side"])) for r in heat] == list(enumerate(sides, 1))
        rates = [int(r["side"]) ** 2 / float(r["seconds"]) / int(r["ranks"]) for r in heat]
        assert [float(r["efficiency"]) for r in heat] == pytest.approx(
            [r / rates[0] for r in rates]
        )
