"""``ht.explain``: follow a function on stand-ins, and show what its plans would do."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from hpctensor.autograd.captures import tensors_reached
from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.core.distribute import print0
from hpctensor.core.state import STATE, WATCHERS
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves, map_leaves
from hpctensor.inspection.dry_run import DryRun, ValuesNeeded
from hpctensor.inspection.simulation import SimulatedMesh, simulated_mesh
from hpctensor.inspection.stages import Explanation
from hpctensor.layout.spec import DTensorSpec, as_ints


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    mesh: ProcessMesh | int | Sequence[int] | None = None,
    show: bool = True,
    **kwargs: Any,
) -> Explanation:
    """Show the placements, transfers and fused kernels of a call. Nothing communicates.

    The function is called on stand-ins without values, so no tensor changes, although its other
    Python runs. If it needs a tensor's values, the explanation ends there and says so.

    Parameters
    ----------
    function : callable
        Plain or jitted. Only what is jitted is shown as fused.
    *args, **kwargs
        Its arguments. A DTensorSpec stands for a tensor of that shape and layout.
    mesh : shape or ProcessMesh, optional
        Plan for this mesh, which may be far larger than the job. Tensors keep their placements if
        it has as many axes as their own. Otherwise those that are sharded get the default ones.
    show : bool, optional
        Whether to print the table, on the first rank.
    """
    if not callable(function):
        raise TypeError(f"ht.explain takes a function and its arguments, not {function!r}")
    meshes = [x.mesh for x in leaves((args, kwargs)) if isinstance(x, DTensor | DTensorSpec)]
    target = _target(mesh, meshes)
    home = target or (meshes[0] if meshes else default_mesh())
    name = getattr(function, "__name__", type(function).__name__)
    dry, before = DryRun(target), STATE.recorder
    reached = tensors_reached([function, *args, *kwargs.values()])
    STATE.recorder, dry.depth = dry, 1
    WATCHERS.append(dry)
    try:
        with home if isinstance(home, SimulatedMesh) or target else nullcontext():
            args, kwargs = map_leaves(dry.argument, (args, kwargs))
            dry.rebind(reached)
            with suppress(ValuesNeeded):
                function(*args, **kwargs)
    finally:
        WATCHERS.remove(dry)
        STATE.recorder = before
        for log in dry.logs.values():
            log.close()
        for (
            path,
            old,
        ) in reached:  # Outer containers come first, which restores the paths through them.
            if (new := path.get()) is not old and new is not None:
                path.set(old)
    explanation = Explanation(name, home, dry.finished(), dry.stopped)
    if show:
        print0(explanation)
    return explanation


def _target(mesh: Any, given: list[ProcessMesh]) -> ProcessMesh | None:
    """Return the mesh to plan for. One made from a shape has the axis names of the arguments'."""
    if mesh is None or isinstance(mesh, ProcessMesh):
        return mesh
    alike = given and given[0].ndim == len(as_ints(mesh))
    return simulated_mesh(mesh, given[0].dim_names if alike else None)
