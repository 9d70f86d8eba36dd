"""GEO-SGD against synchronous training, by the example's own checks."""

from tests.support.jobs import launch, succeeds


def test_geo_sgd_nears_the_synchronous_error_on_a_tenth_of_the_bytes():
    job = launch(2, "-m", "hpctensor.examples.recommender", timeout=120)
    assert succeeds(job).count("(limit ") == 3
