"""Pipe: a Sequential in stages, and a step of it from the batch to the gradients."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from hpctensor.autograd.accumulation import is_unsynced
from hpctensor.autograd.graph import FORWARD, edge_of, sever, severance
from hpctensor.autograd.tape import attach, wanted
from hpctensor.autograd.transforms import leaf_of, no_grad
from hpctensor.comm.collectives import AxisGroup, _portable
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.sections import fenced, sections
from hpctensor.core.state import STATE, unrecorded, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves
from hpctensor.nn import Module, Parameter, Sequential
from hpctensor.pipeline import norms
from hpctensor.pipeline.balance import balance_by_size
from hpctensor.pipeline.executor import Executor
from hpctensor.pipeline.messages import Channel, Message, TensorMeta
from hpctensor.pipeline.placement import GradientMeta, Homes, Loans, batch_size, spec_on
from hpctensor.pipeline.results import Loss, Output, Reduction, Result, reduction_of
from hpctensor.pipeline.schedules import Action, Schedule, inference, pieces
from hpctensor.pipeline.simulation import positive, simulate
from hpctensor.pipeline.stage import generators, is_plain, stages_of
from hpctensor.pipeline.whole_loss import WholeLoss
from hpctensor.random.legacy import GLOBAL

_CHECKPOINTS = ("never", "except_last", "always")
_UNTRAINED = severance(
    "the output of a Pipe in training mode, through which no gradient flows back to its layers. Use "
    "train_step, with what follows in its loss_fn, or .detach() the output if that is meant"
)


class _Report(NamedTuple):
    """What a rank tells the others along the axis when it has done its actions."""

    error: Exception | None
    result: Message | None
    states: list[dict[str, Any]]
    #: By their numbers, the loans and the rank's own parameters that have a gradient.
    owed: dict[int, Any]
    trained: dict[int, GradientMeta]


class Pipe(Module):
    """A Sequential whose layers are cut into stages, which lie along one axis of a mesh.

    Every rank has every layer, under its old name, and a block only of its own stages' tensors. So
    optimizers, state dicts and checkpoints take a Pipe as they take any module. Making one is
    collective, and moves the layers in place, with their placements along the other axes.

    Parameters
    ----------
    sequential : nn.Sequential or iterable of nn.Module
        A generator makes each layer with its stage's mesh as the default, so the model is never
        whole on one rank, and starts with the weights that it would have had. It needs a balance.
    mesh : ProcessMesh
    axis : int or str, optional
        By default the first.
    chunks : int, optional
        The number of micro-batches. A batch with too few rows has fewer.
    schedule : {"1f1b", "gpipe", "interleaved", "zero_bubble"} or callable, optional
        A function ``schedule(ranks, stages, chunks)`` returns a list of Action for each rank.
    balance : sequence of int, optional
        The number of layers in each stage. Of p ranks, rank r has the stages r, r + p and so on.
        By default :func:`balance_by_size` makes one for each rank, or two for "interleaved".
    checkpoint : {"never", "except_last", "always"}, optional
        The micro-batches of which a stage keeps only its inputs, as ``ht.recompute`` does.
    deferred_batch_norm : bool, optional
        Update running statistics once, with the whole batch's.
    """

    def __init__(
        self,
        sequential: Iterable[Module],
        mesh: ProcessMesh,
        *,
        axis: int | str | None = None,
        chunks: int = 1,
        schedule: str | Schedule = "1f1b",
        balance: Sequence[int] | None = None,
        checkpoint: str = "never",
        deferred_batch_norm: bool = False,
    ) -> None:
        if not isinstance(mesh, ProcessMesh):
            raise TypeError(f"Pipe: mesh must be a ProcessMesh, not {mesh!r}")
        if checkpoint not in _CHECKPOINTS:
            raise ValueError(f"Pipe: checkpoint must be one of {_CHECKPOINTS}, not {checkpoint!r}")
        self._mesh, self._axis = mesh, mesh.axis_index(0 if axis is None else axis)
        self._meshes = sections(mesh, self._axis)
        self._chunks, self._schedule = positive("chunks", chunks), schedule
        self._checkpoint, self._deferred = checkpoint, bool(deferred_batch_norm)
        self._actions: dict[tuple[int, bool], Sequence[Action]] = {}
        ranks, named = len(self._meshes), _named(sequential)
        with mesh:
            GLOBAL.get_state()  # Without a seed, all stages must agree on a key before one draws.
        if balance is None:
            if named is None:
                raise ValueError("Pipe: a generator needs balance=, such as balance_by_size gives")
            several = schedule == "interleaved" and 1 < ranks <= len(named) // 2
            balance = balance_by_size([layer for _, layer in named], ranks * (1 + several))
        if not isinstance(balance, Iterable) or isinstance(balance, str):
            raise TypeError(
                f"Pipe: balance must list each stage's number of layers, not {balance!r}"
            )
        self._balance = [positive("each entry of balance", layers) for layers in balance]
        name = getattr(schedule, "__name__", schedule if isinstance(schedule, str) else "custom")
        settings = f"axis={self._axis}, chunks={chunks}, schedule={name!r}, balance={self._balance}"
        _require_same(mesh, "the same arguments", f"{settings}, checkpoint={checkpoint!r}")
        simulate(schedule, ranks, self._chunks, stages=len(self._balance))
        places = [self._meshes[i % ranks] for i, n in enumerate(self._balance) for _ in range(n)]
        homes = Homes()
        if named is None:
            named = list(_built(iter(sequential), places, homes))
        if len(named) != len(places):
            raise ValueError(
                f"Pipe: the balance {self._balance} adds up to {len(places)} layers, but there are "
                f"{len(named)}"
            )
        self._stages = stages_of(named, self._balance, self._meshes)
        if taken := [name for name, _ in named if hasattr(self, name)]:
            raise ValueError(
                f"Pipe: a layer can't have the name {taken[0]!r}, which is a Pipe's own"
            )
        for (name, layer), place in zip(named, places, strict=True):
            homes.move(layer, place)
            self.add_module(name, layer)
        # If a generator with no seed was made on a stage, the other ranks differ in its key.
        own = generators(self)[1:]
        for source, state in zip(
            own, AxisGroup(mesh).share([s.state for s in own])[0], strict=True
        ):
            source.state = state
        self._training = getattr(sequential, "_training", True)

    @property
    def balance(self) -> list[int]:
        """The number of layers in each stage."""
        return list(self._balance)

    @property
    def meshes(self) -> list[ProcessMesh]:
        """Each stage's mesh. It has all the axes of the whole, and the pipeline's has extent 1."""
        return [stage.mesh for stage in self._stages]

    def __len__(self) -> int:
        return sum(self._balance)

    def __iter__(self) -> Iterator[Any]:
        return (layer for stage in self._stages for layer in stage.layers)

    def __getitem__(self, index: int) -> Any:
        return list(self)[index]

    def extra_repr(self) -> str:
        """See :meth:`Module.extra_repr`."""
        return f"balance={self._balance}, chunks={self._chunks}, schedule={self._schedule!r}"

    def forward(self, *inputs: Any) -> Any:
        """Return the model's output for a batch, on the whole mesh. No gradient flows back. Collective."""
        _refuse_tangents()
        with no_grad():
            made = self._step(inputs[0] if len(inputs) == 1 else inputs, None, None, "sum")
        results = [x for x in leaves(made) if isinstance(x, DTensor)]
        if wanted(*leaves(inputs)):
            attach("a Pipe", results, list(map(edge_of, leaves(inputs))), _stop, any_order=True)
        elif self.training and wanted(*self.parameters()):
            for result in results:
                sever(result, _UNTRAINED)
        return made

    def train_step(
        self,
        x: Any,
        y: Any,
        loss_fn: Callable[[Any, Any], Any],
        *,
        reduction: Reduction = None,
    ) -> DTensor:
        """Run forward and backward, add to each ``.grad``, and return the batch's loss. Collective.

        Under ``ht.no_grad()`` it only finds the loss. An error in a stage is raised on every rank,
        or ends the job if only some of that stage's ranks have it.

        Parameters
        ----------
        x, y : array_like, or containers of them
            The whole batch. Tensors and NumPy arrays are cut along dim 0, and anything else goes
            whole to each micro-batch. A tensor keeps its placements along the other mesh axes.
        loss_fn : callable
            ``loss_fn(output, y)`` returns the loss, on the last stage.
        reduction : {"mean", "sum"} or callable, optional
            What ``loss_fn`` does with its terms: "mean" weights micro-batches by their rows, and
            ``reduction(y)`` returns what a micro-batch's mean divides by. It is known for the
            losses of ``nn``. If it is not, ``loss_fn`` is given the whole batch: once with the
            schedule "gpipe", and else for each micro-batch, with stand-ins for outputs yet to come.
            There, a loss that couples rows raises.

        Returns
        -------
        DTensor
            A scalar, replicated on the whole mesh.
        """
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of the output and y, not {loss_fn!r}")
        _refuse_tangents()
        loss: DTensor = self._step(x, y, loss_fn, reduction)
        return loss

    def _step(self, x: Any, y: Any, loss_fn: Any, reduction: Reduction) -> Any:
        self._mesh.require_member("running a Pipe")
        with (
            unrecorded("running a Pipe", self._mesh),
            fenced(self._mesh, "a Pipe's batch and loss must lie on its mesh"),
        ):
            return self._run(x, y, loss_fn, reduction)

    def _run(self, x: Any, y: Any, loss_fn: Any, reduction: Reduction) -> Any:
        rows, parameters = self._micro_batches((x, y)), self._parameters()
        actions, own = self._actions_for(len(rows)), self._meshes[self._position]
        layers = {mesh: list[Module]() for mesh in self._meshes}
        for stage in self._stages:
            layers[stage.mesh] += stage.layers
        last = self._stages[-1].mesh
        layers[last] += [loss_fn] if isinstance(loss_fn, Module) else []

        loans = Loans(self._meshes)
        inputs = [loans.micro_batch(x, part, self._meshes[0]) for part in rows]
        targets = [loans.micro_batch(y, part, last) for part in rows]
        for mesh, held in layers.items():
            loans.borrow(held, mesh)
        loss_fn = loans.bound(loss_fn, last)
        result: Result = Output()
        if loss_fn is not None:
            result = by_parts = Loss(
                loss_fn, reduction := reduction_of(loss_fn, reduction), targets, rows
            )
            if reduction is None and len(rows) > 1:
                target = loans.micro_batch(y, range(rows[-1].stop), last)
                final = [action for action in actions if action.stage == len(self._stages) - 1]
                result = WholeLoss(loss_fn, target, rows, final, by_parts)
        sources = generators(layer for held in layers.values() for layer in held)
        spared = {"never": len(rows), "except_last": 1, "always": 0}[self._checkpoint]
        ends = list(map(leaf_of, parameters))
        unsynced = {leaf for leaf in ends if leaf is not None and is_unsynced(leaf)}
        executor = Executor(
            self._stages, own, len(self._meshes), Channel(self._mesh, self._axis, own), loans, rows,
            inputs, result, sources, len(rows) - spared, unsynced,
        )  # fmt: skip
        reports: list[_Report] = []
        with loans.in_use():
            deferrals = norms.defer(layers[own]) if self._deferred else []
            try:
                made = executor.run(actions)
                trained = {
                    at: GradientMeta.of(p.grad)
                    for at, p in enumerate(parameters)
                    if p.mesh is own and p.grad is not None
                }
                owed = executor.guarded("the end of the step", loans.owed) or {}
                reports = AxisGroup(self._mesh, [self._axis]).share(
                    _Report(
                        _sendable(executor.error), made and made._replace(blocks=()),
                        executor.states, owed, trained,
                    )
                )  # fmt: skip
            finally:
                for deferral in deferrals:
                    deferral.end(bool(reports) and all(r.error is None for r in reports))
        for source, state in zip(sources, reports[-1].states, strict=True):
            source.state = state
        # Another stage's gradient is an empty block here, so optimizers keep one state on all ranks.
        for report in reports:
            for at, meta in report.trained.items():
                if at not in trained and (leaf := ends[at]) is not None:
                    leaf.grad = meta.blank(leaf.grad_spec)
        for error in (executor.error, *(report.error for report in reports)):
            if error is not None:
                raise error
        loans.repay({at: rows for report in reports for at, rows in report.owed.items()})
        sent = reports[-1].result
        assert sent is not None
        return (made or sent.blank(last)).open(last, self._published)

    @property
    def _position(self) -> int:
        return self._mesh.part([self._axis])

    def _parameters(self) -> list[Parameter]:
        """Return the parameters, unless the model has been changed under its stages."""
        if [id(layer) for _, layer in self._own(Module)] != [id(layer) for layer in self]:
            raise ValueError("a Pipe's layers can't be replaced: make a new Pipe")
        named = dict(self.named_parameters())
        for name, parameter in named.items():
            if parameter.mesh not in self._meshes:
                raise ValueError(
                    f"Pipe: the parameter {name!r} has been moved off its stage, to "
                    f"{parameter.mesh}: shard the layers first, and then make the Pipe"
                )
        return list(named.values())

    def _micro_batches(self, batch: Any) -> list[range]:
        """Return each micro-batch's rows, once the ranks have agreed on the batch's."""
        with AxisGroup(self._mesh).agreement():
            size = batch_size(batch)
        call = f"{size} rows {'with' if STATE.recording else 'without'} gradients"
        _require_same(self._mesh, "the whole batch, in the same call", call)
        return pieces(size, min(self._chunks, size // norms.fewest_rows(self)) or 1)

    def _actions_for(self, chunks: int) -> Sequence[Action]:
        key, ranks, stages = (chunks, STATE.recording), len(self._meshes), len(self._stages)
        if key not in self._actions:
            self._actions[key] = (
                simulate(self._schedule, ranks, chunks, stages=stages).actions
                if STATE.recording
                else inference(ranks, stages, chunks)
            )[self._position]
        return self._actions[key]

    def _published(self, tensor: DTensor, meta: TensorMeta) -> DTensor:
        """Move a result from the last stage to the whole mesh."""
        whole = tensor.reshard(spec_on(self._mesh, tensor.spec))
        return whole[()] if meta.scalar else whole


def _stop(*gradients: Any) -> Sequence[Any]:
    """The backward of a Pipe's output, whose inputs require a gradient."""
    message = (
        "no gradient flows back through a Pipe's output: use train_step, or .detach() its input"
    )
    if STATE.recording:
        raise NotImplementedError(message)
    warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1])
    return ()


def _refuse_tangents() -> None:
    if FORWARD.levels and STATE.recording:
        raise NotImplementedError("ht.jvp can't follow a Pipe from stage to stage")


def _require_same(mesh: ProcessMesh, what: str, text: str) -> None:
    if len(texts := set(AxisGroup(mesh).share(text))) > 1:
        raise ValueError(
            f"every rank must give a Pipe {what}, but they give {' and '.join(sorted(texts))}"
        )


def _named(layers: Iterable[Module]) -> list[tuple[str, Module]] | None:
    """Return the layers with their names, unless they are yet to be made."""
    if isinstance(layers, Iterator):
        return None
    if isinstance(layers, list | tuple):
        layers = Sequential(*layers)
    if not isinstance(layers, Sequential):
        raise TypeError(f"Pipe takes a Sequential or a generator of layers, not {type(layers)}")
    if layers._own(DTensor) or not is_plain(layers):
        raise TypeError(
            "Pipe runs a Sequential's layers one by one, so it can't have a forward, hooks or "
            "tensors of its own: put them in a layer"
        )
    return layers._own(Module)


def _built(
    layers: Iterator[Module], places: Sequence[ProcessMesh], homes: Homes
) -> Iterator[tuple[str, Module]]:
    """Make each layer on its stage, and move there at once whatever it has put elsewhere."""
    for at in count():
        with places[min(at, len(places) - 1)] as mesh:
            try:
                layer = next(layers)
            except StopIteration:
                return
        if not isinstance(layer, Module):
            raise TypeError(f"Pipe takes instances of Module, not {layer!r}")
        homes.move(layer, mesh)
        yield str(at), layer


def _sendable(error: Exception | None) -> Exception | None:
    if error is None or (sent := _portable(error)) is None:
        return None
    sent.__notes__ = error.__notes__
    return sent
