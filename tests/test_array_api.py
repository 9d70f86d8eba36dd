"""The Python Array API standard: its names and parameters, and SciPy running on it."""

import inspect

import array_api_strict as strict
import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops.elementwise.ufunc import Ufunc
from tests.support.jobs import run_script, succeeds

#: What array-api-strict has beyond the standard.
EXTRAS = {
    "ArrayAPIStrictFlags", "Device", "get_array_api_strict_flags", "reset_array_api_strict_flags",
    "set_array_api_strict_flags",
}  # fmt: skip


def refusals(ours, theirs):
    """Return how a function of ours refuses calls that the standard's signature allows."""
    parameters = inspect.signature(theirs).parameters.values()
    if isinstance(ours, Ufunc):
        return [] if ours.nin == len(parameters) else ["the number of operands"]
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    only = [p for p in parameters if p.kind is p.POSITIONAL_ONLY]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    many = [0, 0] * any(p.kind is p.VAR_POSITIONAL for p in parameters)
    calls = [
        ([*positional, *many], [p for p in named if p not in positional]),
        ([*only, *many], named),
        (
            [*(p for p in only if p.default is p.empty), *many],
            [p for p in named if p.default is p.empty],
        ),
    ]
    found = []
    for args, keywords in calls:
        try:
            inspect.signature(ours).bind(*args, **{p.name: 0 for p in keywords})
        except TypeError as error:
            found.append(str(error))
    return found


def differences(ours, theirs, names):
    found = {name: ["missing"] for name in names if not hasattr(ours, name)}
    for name in set(names) - set(found):
        if inspect.isroutine(getattr(theirs, name)):
            found[name] = refusals(getattr(ours, name), getattr(theirs, name))
    return {name: faults for name, faults in found.items() if faults}


@pytest.mark.parametrize("part", ["", "linalg", "fft"])
def test_every_name_and_parameter_of_the_standard_exists(part):
    ours, theirs = (getattr(xp, part) if part else xp for xp in (ht, strict))
    assert ht.__array_api_version__ == strict.__array_api_version__
    assert differences(ours, theirs, set(theirs.__all__) - EXTRAS) == {}


def test_the_array_and_the_inspection_object_have_every_member():
    array, info = type(strict.zeros(1)), strict.__array_namespace_info__()
    names = [
        name
        for name, member in vars(array).items()
        if (name.endswith("__") or not name.startswith("_"))
        and (inspect.isfunction(member) or isinstance(member, property))
        and name not in ("__buffer__", "__release_buffer__")  # Not in the standard.
    ]
    assert len(names) > 60
    assert differences(ht.DTensor, array, names) == {}
    names = [name for name in dir(info) if not name.startswith("_")]
    assert differences(ht.__array_namespace_info__(), info, names) == {}


@pytest.mark.mpi
def test_a_device_is_a_mesh(mesh):
    t, info = ht.ones((4, 3)), ht.__array_namespace_info__()
    assert t.__array_namespace__(api_version="2024.12") is ht
    assert info.devices() == (info.default_device(),) == (t.device,)
    assert info.default_dtypes(device=mesh)["real floating"] == t.dtype
    assert list(info.dtypes(kind="complex floating")) == ["complex64", "complex128"]
    with pytest.raises(ValueError, match=r"1999\.12"):
        t.__array_namespace__(api_version="1999.12")

    other = ht.ProcessMesh(list(range(mesh.size))[::-1], ["back"])
    moved = t.to_device(other)
    xp = moved.__array_namespace__()
    assert xp is moved.T.__array_namespace__()
    made = (moved, xp.zeros(3), xp.asarray(2.0), xp.fft.fftfreq(4))
    assert {x.device for x in made} == {other, xp.__array_namespace_info__().default_device()}
    assert (float(moved.sum()), xp.float64, ht.zeros(3).device) == (12, np.float64, mesh)


@pytest.mark.mpi
def test_dlpack_shares_replicated_tensors_only(mesh):
    array = np.arange(4.0)
    t, copy = ht.from_dlpack(array), ht.from_dlpack(array, copy=True)
    t[0] = 7
    assert np.shares_memory(np.from_dlpack(t), array)
    assert (array[0], np.from_dlpack(copy)[0]) == (7, 0)
    assert t.__dlpack_device__() == array.__dlpack_device__()
    with pytest.raises(BufferError, match=r"\.local"):
        np.from_dlpack(ht.ones(4))


def test_scipy_runs_on_a_sub_communicator():
    """The third rank takes no part, so any use of the world's mesh would hang."""
    source = """
        import warnings
        from mpi4py import MPI
        from hpctensor.sharding import cost

        comm = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank // 2)
        if comm.size == 2:
            from scipy import fft, special

            warnings.simplefilter("error", ht.GatherWarning)
            mesh = ht.ProcessMesh([0, 1], comm=comm)
            a = np.random.default_rng(0).normal(size=(65, 64, cost.GATHER_BYTES // 32768 + 1))
            for dim in (0, 2):
                t = ht.shard_tensor(a, mesh, [ht.Shard(dim)])
                for f in (
                    special.softmax,
                    lambda x: special.softmax(x, axis=0),
                    special.logsumexp,
                    lambda x: special.logsumexp(x, axis=0, b=2.0),
                    lambda x: special.logsumexp(x * 1j, axis=2),
                    fft.rfftn,
                ):
                    result = f(t)
                    assert result.mesh is mesh
                    assert result.ndim < 3 or not result.spec.is_replicated
                    ht.testing.assert_allclose(result, f(a), 1e-9, 1e-10, strict=True)
            print("matched")
    """
    assert "matched" in succeeds(run_script(3, source, env={"SCIPY_ARRAY_API": "1"}))
