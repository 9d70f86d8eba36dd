"""Array files, read and written in parallel: .npy, HDF5, Zarr and safetensors."""

from hpctensor.io.files import describe, load, save

__all__ = ["describe", "load", "save"]
