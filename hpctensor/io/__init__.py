"""Array files, read and written in parallel: .npy, .npz, HDF5, NetCDF, Zarr, safetensors and text."""

from hpctensor.io.files import describe, load, save
from hpctensor.io.into import load_into
from hpctensor.io.numpy_files import fromfile, loadtxt, savetxt, savez, savez_compressed
from hpctensor.io.series.writer import Series

__all__ = [
    "Series",
    "describe",
    "fromfile",
    "load",
    "load_into",
    "loadtxt",
    "save",
    "savetxt",
    "savez",
    "savez_compressed",
]
