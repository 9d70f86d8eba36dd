"""The U-Net learns the solver's steps, with both skips crossing stages."""

from tests.support.jobs import launch, succeeds


def test_the_unet_passes_its_own_check():
    args = "--schedule", "interleaved", "--batch", 4, "--chunks", 2
    assert "(limit " in succeeds(launch(2, "-m", "hpctensor.examples.unet_pipeline", *args))
