"""The trainer's role: local steps, with an exchange in the background every so often."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

from hpctensor.core.state import ALONE, need_values
from hpctensor.nn.module import Module
from hpctensor.paramserver.deltas import Piece, Replica
from hpctensor.paramserver.server import Pieces, Terms
from hpctensor.rpc.calls import RRef, wait_all
from hpctensor.rpc.future import Future
from hpctensor.rpc.scope import SCOPE
from hpctensor.rpc.session import current


class Trainer:
    """Stands in for the optimizer in a training loop. :meth:`GeoSgdPlan.trainer` makes it.

    Leaving ``with plan.trainer() as trainer:`` without an exception flushes and closes it.

    Attributes
    ----------
    optimizer
        The wrapped optimizer, which is what a learning rate schedule takes.
    steps : int
    """

    def __init__(
        self,
        terms: Terms,
        model: Module,
        optimizer: Any,
        servers: Mapping[int, RRef],
        push_every: int,
        timeout: float | None,
    ) -> None:
        self.optimizer, self.steps = optimizer, 0
        self._terms, self._servers, self._push_every = terms, servers, push_every
        self._agent, self._thread = current(), None if SCOPE.agent else threading.current_thread()
        self._model, parameters = model, dict(model.named_parameters())
        self._replicas = [Replica(block, parameters[block.variable.name]) for block in terms.blocks]
        self._replies: list[Future] = []
        self._closed = False
        self._join(timeout)
        self._agent.farewells.append(self._farewell)

    def _join(self, timeout: float | None) -> None:
        me, servers = self._agent.rank, self._servers
        if me == self._terms.trainers[0]:
            values = self._by_server(lambda replica: Piece(None, replica.read()), True)
            wait_all([servers[s].rpc_async(None)._load(values[s], False) for s in servers])
        try:
            replies = wait_all([server.rpc_async(timeout)._join(me) for server in servers.values()])
        except TimeoutError:
            missing = wait_all([server.rpc_async()._missing() for server in servers.values()])
            wait_all([server.rpc_async()._flush(me, {}, False) for server in servers.values()])
            raise TimeoutError(
                f"ranks {sorted(set().union(*missing))} did not call plan.trainer() within "
                f"{timeout:g} s: every trainer must, or pass a larger timeout="
            ) from None
        for pieces in replies:
            self._take(pieces, Replica.reset)

    @property
    def param_groups(self) -> Any:
        """The optimizer's."""
        return self.optimizer.param_groups

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Call the optimizer's."""
        self.optimizer.zero_grad(*args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the optimizer, apply the pulls that have arrived, and push if that is due.

        It waits only if a push is due before the previous one has been answered.
        """
        self._require_open("step")

        def evaluate() -> Any:
            loss = closure() if closure else None
            for replica in self._replicas:
                replica.touch()
            return loss

        if closure is None:
            evaluate()
        loss = self.optimizer.step() if closure is None else self.optimizer.step(evaluate)
        self.steps += 1
        due = self.steps % self._push_every == 0
        self._apply(wait=due)
        if due:
            count = len(self._terms.trainers)
            self._send("_exchange", self._by_server(lambda replica: replica.push(count), False))
        return loss

    def flush(self) -> None:
        """Send all that is unsent, wait for the other trainers to do so, and pull.

        All open trainers must call it. They then equal the servers, bit for bit, and may train on.
        """
        self._require_open("flush")
        self._apply(wait=True)
        self._send("_flush", self._by_server(Replica.drain, True), True)
        self._apply(wait=True)

    def close(self) -> None:
        """Send all that is unsent, and leave: the others no longer wait for this trainer.

        ``rpc.shutdown()`` does this for the trainers that its thread made.
        """
        if not self._closed:
            self._closed = True
            self._agent.farewells.remove(self._farewell)
            for server in self._servers.values():
                server.rpc_sync(None)._excuse(self._agent.rank)
            try:
                self._apply(wait=True)
            finally:
                self._send("_flush", self._by_server(Replica.drain, True), False)
            wait_all(self._replies)

    def _farewell(self) -> None:
        # One that a remote call made, or that another thread runs, may still be at work.
        thread = self._thread
        if thread and (thread is threading.current_thread() or not thread.is_alive()):
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        if kind is None and not self._closed:
            self.flush()
        self.close()

    def _require_open(self, action: str) -> None:
        need_values(f"a trainer's {action}", ALONE)
        if self._closed:
            raise RuntimeError(f"{action}: this trainer is closed, by close() or rpc.shutdown()")

    def _by_server(
        self, take: Callable[[Replica], Piece | None], buffers: bool
    ) -> dict[int, Pieces]:
        taken: dict[int, Pieces] = {server: {} for server in self._servers}
        for at, replica in enumerate(self._replicas):
            if (piece := take(replica)) is not None:
                taken[replica.block.server][at] = piece
        if buffers and self._agent.rank == self._terms.trainers[0]:
            state = self._model.state_dict()
            for name in self._terms.buffers:
                taken[self._terms.servers[0]][name] = Piece(None, state[name].numpy())
        return taken

    def _send(self, method: str, by_server: dict[int, Pieces], *options: Any) -> None:
        for server, pieces in by_server.items():
            call = getattr(self._servers[server].rpc_async(None), method)
            self._replies.append(call(self._agent.rank, pieces, *options))

    def _apply(self, wait: bool) -> None:
        for reply in [reply for reply in self._replies if wait or reply.done()]:
            pieces: Pieces = reply.wait()
            self._replies.remove(reply)
            self._take(pieces, Replica.pull)

    def _take(self, pieces: Pieces, apply: Callable[[Replica, Piece], None]) -> None:
        buffers = {}
        for at, piece in pieces.items():
            if isinstance(at, str):
                buffers[at] = piece.values
            else:
                apply(self._replicas[at], piece)
        if buffers:
            self._model.load_state_dict(buffers, strict=False)
