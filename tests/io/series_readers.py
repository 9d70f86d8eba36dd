"""Reading a series with other people's libraries."""

import numpy as np
import xarray as xr
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOHDF import vtkHDFReader

KINDS = ["nc", "zarr", "h5", "vtkhdf"]


def in_xarray(path):
    return xr.load_dataset(path, decode_times=False)


def in_vtk(path):
    """Return each step's image, and its arrays by kind and name."""
    reader, steps = vtkHDFReader(), []
    reader.SetFileName(str(path))
    reader.UpdateInformation()
    for step in range(reader.GetNumberOfSteps()):
        reader.SetStep(step)
        reader.Update()
        image = reader.GetOutput()
        data = {
            "point": image.GetPointData(),
            "cell": image.GetCellData(),
            "field": image.GetFieldData(),
        }
        arrays = {
            f"{kind} {group.GetArrayName(i)}": np.array(vtk_to_numpy(group.GetArray(i)))
            for kind, group in data.items()
            for i in range(group.GetNumberOfArrays())
        }
        steps.append(arrays)
    return image, steps
