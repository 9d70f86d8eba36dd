"""GeoSgdPlan: both roles, derived from an ordinary model and optimizer."""

from collections.abc import Hashable, Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from hpctensor.core.observe.text import columns, in_bytes
from hpctensor.core.tensor import DTensor
from hpctensor.nn.embeddings import Table
from hpctensor.nn.module import Module
from hpctensor.paramserver.blocks import DISPATCHERS, Variable, lay_out
from hpctensor.paramserver.deltas import Host, Piece
from hpctensor.paramserver.server import Pieces, Server, Terms
from hpctensor.paramserver.trainer import Trainer
from hpctensor.rpc.agent import Agent
from hpctensor.rpc.calls import RRef, rpc_async, wait_all
from hpctensor.rpc.future import Future
from hpctensor.rpc.session import current
from hpctensor_kernels.dtypes import is_inexact

_START_SECONDS = 600.0


class GeoSgdPlan:
    """GEO-SGD: trainers run the whole optimizer, and now and then exchange deltas with servers.

    Every rank of the plan makes it with the same arguments, and then takes its roles. Making and
    printing one communicates nothing, and needs no rpc.

    Parameters
    ----------
    model : Module
        A trainer's is on ``rpc.local_mesh()``. Its parameters are exchanged. At the start and at
        each flush, its persistent buffers become the first trainer's.
    optimizer : Optimizer
        Any, over parameters of the model. A rank that only serves may pass None.
    trainers, servers : sequence of int
        Ranks. One may be both.
    push_every : int, optional
        The steps between a trainer's exchanges.
    min_block_size : int, optional
        A variable is sliced among the servers as far as its blocks keep about this many elements.
    dispatch : {"round_robin", "hash", "size"}, optional
        Blocks go to the servers in turn, by a hash of their names, or so as to balance the bytes.
    sparse : iterable of str, optional
        The parameters of which only touched rows travel. By default the tables of embeddings.
    max_staleness : int, optional
        A trainer makes its next push only when it has pulled all but this many of the rounds
        that it has pushed, from every other trainer. By default no trainer waits for another.

    Attributes
    ----------
    blocks : tuple
        Each has a ``name``, a ``variable``, the rows ``start`` to ``stop``, and a ``server``.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Any,
        trainers: Iterable[int],
        servers: Iterable[int],
        *,
        push_every: int = 100,
        min_block_size: int = 8192,
        dispatch: str = "round_robin",
        sparse: Iterable[str] | None = None,
        max_staleness: int | None = None,
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"GeoSgdPlan takes an nn.Module, not a {type(model).__name__}")
        if not isinstance(dispatch, str) or dispatch not in DISPATCHERS:
            raise ValueError(f"dispatch must be one of {', '.join(DISPATCHERS)}, not {dispatch!r}")
        self.trainers, self.servers = _ranks("trainers", trainers), _ranks("servers", servers)
        self.push_every = _count("push_every", push_every, 1)
        bound = None if max_staleness is None else _count("max_staleness", max_staleness, 0)
        self._model, self._optimizer = model, optimizer
        self._parameters = {name: p for name, p in model.named_parameters() if is_inexact(p.dtype)}
        if not self._parameters:
            raise ValueError("GeoSgdPlan: the model has no floating-point parameters")
        known = set(map(id, model.parameters()))
        for group in getattr(optimizer, "param_groups", ()):
            for p in (p for p in group["params"] if id(p) not in known):
                raise ValueError(
                    f"GeoSgdPlan: the optimizer has a parameter of shape {p.shape} that is not the "
                    "model's, which the trainers would never share"
                )
        tables = _tables(model, sparse)
        self._variables = [
            Variable(name, p.shape, p.dtype, id(p) in tables)
            for name, p in self._parameters.items()
        ]
        least = _count("min_block_size", min_block_size, 1)
        self.blocks = tuple(lay_out(self._variables, self.servers, least, dispatch))
        first = {id(p): name for name, p in self._parameters.items()}
        state = model.state_dict(keep_vars=True)
        #: For each key of the model's state, the name under which the servers hold it.
        self._keys = {key: first.get(id(x), key) for key, x in state.items()}
        buffers = tuple(key for key, x in state.items() if id(x) not in first)
        self._terms = Terms(self.trainers, self.servers, self.blocks, buffers, bound)
        self._agent: Agent | None = None
        self._key: Hashable = None
        self._server: Server | None = None
        self._trained = False

    def __repr__(self) -> str:
        rows = [("block", "kind", "rows", "size", "server")]
        for block in self.blocks:
            kind, span = (
                "sparse" if block.variable.sparse else "dense",
                f"{block.start}:{block.stop}",
            )
            rows.append((block.name, kind, span, in_bytes(block.nbytes), str(block.server)))
        bound = self._terms.max_staleness
        return (
            f"GeoSgdPlan: trainers {list(self.trainers)} push to servers {list(self.servers)} every "
            f"{self.push_every} steps{f', at most {bound} pushes stale' * (bound is not None)}\n"
            + columns(rows, left=2)
        )

    def _enter(self, action: str, ranks: Iterable[int]) -> Agent:
        """Check this rank, and give the plan the name by which its ranks find each other."""
        agent = current()
        if (highest := max(*self.trainers, *self.servers)) >= agent.size:
            raise ValueError(f"the plan has rank {highest}, but rpc runs on {agent.size} ranks")
        if agent.rank not in ranks:
            raise ValueError(f"{action} is for ranks {sorted(set(ranks))}, not rank {agent.rank}")
        if self._agent is not agent:
            plans = agent.registry.setdefault((self.trainers, self.servers), [])
            plans.append(None)
            self._agent, self._key = agent, (self.trainers, self.servers, len(plans))
            self._server, self._trained = None, False
        return agent

    def server(self) -> Server:
        """Start serving this rank's blocks, unless it does already, and return at once."""
        self._enter("plan.server()", self.servers)
        server = self._serve()
        server._open._resolve(None)
        return server

    def _serve(self) -> Server:
        if self._server is None:
            self._server = Server(self._terms)
            _rendezvous(self._key)._resolve(self._server)
        return self._server

    def _connect(self, action: str, timeout: float | None, trains: bool = False) -> dict[int, RRef]:
        me = self._enter(action, self.trainers + self.servers).rank
        if me in self.servers:
            self.server() if trains else self._serve()
        request = self._key, self._terms, me, trains
        found = [
            rpc_async(s, _find, request, None, None if s == me else timeout) for s in self.servers
        ]
        try:
            return dict(zip(self.servers, wait_all(found), strict=True))
        except TimeoutError as error:
            error.add_note("Every server must call plan.server(), of a plan with the same ranks.")
            raise

    def trainer(self, timeout: float | None = _START_SECONDS) -> Trainer:
        """Wait for the servers and the other trainers, and return this rank's trainer.

        The model takes the servers' values. Those are the first trainer's, unless some were loaded.
        On a rank that is a server too, this starts that.

        Parameters
        ----------
        timeout : float or None, optional
            How many seconds to wait for the others.
        """
        agent = self._enter("plan.trainer()", self.trainers)
        if self._trained:
            raise RuntimeError("this plan has made its trainer on this rank: make another plan")
        if not callable(getattr(self._optimizer, "step", None)):
            raise TypeError(f"a trainer needs an optimizer, not {self._optimizer!r}")
        for name, p in self._parameters.items():
            if p.mesh is not agent.mesh:
                raise ValueError(
                    f"the parameter {name!r} is on {p.mesh}, but a trainer works alone: build the "
                    "model inside `with rpc.local_mesh():`, or call model.to(rpc.local_mesh())"
                )
        servers = self._connect("plan.trainer()", timeout, trains=True)
        self._trained = True
        return Trainer(self._terms, self._model, self._optimizer, servers, self.push_every, timeout)

    def state_dict(self) -> dict[str, Host]:
        """Fetch the servers' values as NumPy arrays, by the model's keys. Any one rank of the plan may.

        They don't depend on the slicing. After a flush they hold all training so far.
        """
        servers = self._connect("plan.state_dict()", _START_SECONDS)
        held: dict[str, Host] = {}
        for blocks in wait_all(
            [server.rpc_async(None).state_dict() for server in servers.values()]
        ):
            held |= blocks
        if len(held) < len(self.blocks) + len(self._terms.buffers):
            raise RuntimeError("the servers have no values until the first trainer has started")
        state = {v.name: np.empty(v.shape, v.dtype) for v in self._variables}
        for block in self.blocks:
            np.atleast_1d(state[block.variable.name])[block.start : block.stop] = held.pop(
                block.name
            )
        state |= held
        return {key: state[name] for key, name in self._keys.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Set the servers' values, from any rank of the plan, before it takes its roles.

        Everything is checked first. The values may come from a plan with other ranks.
        """
        if odd := set(state_dict) ^ set(self._keys):
            raise ValueError(f"the state and the model differ in the keys {sorted(odd, key=str)}")
        state = {}
        for name, own in self._model.state_dict().items():
            value, shape, dtype = state_dict[name], own.shape, own.dtype
            value = value.numpy() if isinstance(value, DTensor) else np.asarray(value)
            if value.shape != shape or not np.can_cast(value.dtype, dtype, "same_kind"):
                raise ValueError(
                    f"{name!r} is {value.dtype} {value.shape} in the state, but {dtype} {shape} in "
                    "the model"
                )
            state[name] = value.astype(dtype, copy=False)
        servers = self._connect("plan.load_state_dict()", _START_SECONDS)
        values: dict[int, Pieces] = {server: {} for server in servers}
        values[self.servers[0]] = {name: Piece(None, state[name]) for name in self._terms.buffers}
        for at, block in enumerate(self.blocks):
            whole = np.atleast_1d(state[block.variable.name])
            values[block.server][at] = Piece(None, whole[block.start : block.stop])
        wait_all([servers[s].rpc_async(None)._load(values[s], True) for s in servers])


def _rendezvous(key: Hashable) -> Future:
    agent = current()
    future: Future = agent.registry.setdefault(key, agent.future())
    return future


def _find(key: Hashable, terms: Terms, rank: int, trains: bool) -> RRef:
    server = _rendezvous(key).wait()
    server._check(terms, rank)
    if trains:
        server._open.wait()
    return RRef(server)


def _count(name: str, value: Any, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"GeoSgdPlan: {name} must be an integer, not {value!r}")
    if int(value) < lowest:
        raise ValueError(f"GeoSgdPlan: {name} must be at least {lowest}, not {value}")
    return int(value)


def _ranks(role: str, given: Any) -> tuple[int, ...]:
    if not isinstance(given, Iterable):
        raise TypeError(f"GeoSgdPlan: {role} must list ranks, such as range(2), not be {given!r}")
    ranks = tuple(_count(f"each of the {role}", rank, 0) for rank in given)
    if not ranks or len(set(ranks)) < len(ranks):
        raise ValueError(
            f"GeoSgdPlan: {role} must be one or more distinct ranks, not {list(ranks)}"
        )
    return ranks


def _tables(model: Module, sparse: Iterable[str] | None) -> set[int]:
    """Return the ids of the sparse parameters."""
    if sparse is None:
        return {id(layer.weight) for layer in model.modules() if isinstance(layer, Table)}
    if isinstance(sparse, str) or not isinstance(sparse, Iterable):
        raise TypeError(f"GeoSgdPlan: sparse must list names of parameters, not be {sparse!r}")
    return {id(model.get_parameter(name)) for name in sparse}
