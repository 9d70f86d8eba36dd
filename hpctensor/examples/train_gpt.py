"""Train a small transformer on a data x tensor mesh, until it knows its sums."""

import time
from collections.abc import Iterator

import numpy as np

import hpctensor as ht
from hpctensor.examples import console
from hpctensor.examples.transformer import GPT, Config, generate, plan
from hpctensor.nn import functional as F

#: The text is lines such as "7+8=15;". No single character tells what follows the equals sign.
LINES = [f"{a}+{b}={a + b:02};" for a in range(10) for b in range(10)]
ALPHABET = "0123456789+=;"


def encode(text: str) -> list[int]:
    """Return a token for each character."""
    return [ALPHABET.index(character) for character in text]


def train(
    model: GPT, mesh: ht.ProcessMesh, steps: int, batch: int, rate: float = 1e-2
) -> Iterator[float]:
    """Take steps on random lines, which are split over the data axis. Yield each loss."""
    optimizer = ht.optim.AdamW(model.parameters(), lr=rate, betas=(0.9, 0.95))
    text, random = np.array([encode(line) for line in LINES]), np.random.default_rng(0)
    by_row = ht.DistAttr(mesh, ["data", None])
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 20, 1, 2 - 2 * step / steps)
        lines = ht.shard_tensor(text[random.integers(len(text), size=batch)], mesh, by_row)
        logits = model(lines[:, :-1])
        loss = F.cross_entropy(logits.reshape(-1, len(ALPHABET)), lines[:, 1:].reshape(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield float(loss)


def main() -> None:
    """Train the model, and test it on every sum."""
    parser = console.Parser("train_gpt", __doc__)
    positive = console.at_least(1)
    parser.add_argument(
        "--data", type=positive, help="ranks that split the batch (None: 2 for 4, 6, ..., else 1)"
    )
    parser.add_argument("--steps", type=positive, default=400, help="optimizer steps")
    parser.add_argument("--batch", type=positive, default=64, help="lines a step")
    parser.add_argument("--layers", type=positive, default=1, help="blocks")
    parser.add_argument("--heads", type=positive, default=4, help="heads, each 16 wide")
    parser.add_argument("--sequence", action="store_true", help="split norms by token too")
    args = parser.parse_args()

    ranks = ht.init_mesh().size
    data = args.data or (2 if ranks > 2 and ranks % 2 == 0 else 1)
    if ranks % data:
        parser.error(f"--data {data} does not divide the {ranks} ranks")
    mesh = ht.init_mesh((data, -1), ["data", "tensor"], device=args.device)
    ht.random.seed(0)
    width = 16 * args.heads
    config = Config(len(ALPHABET), len(LINES[0]), width, args.heads, args.layers, 4 * width)
    model = ht.shard_layer(GPT(config), mesh, plan(config, "tensor", sequence=args.sequence))

    start, steps = time.perf_counter(), train(model, mesh, args.steps, args.batch)
    losses = [next(steps) for _ in console.progress(range(args.steps), mesh, "train_gpt")]
    seconds = time.perf_counter() - start
    ht.print0(f"{mesh.shape[0]} x {mesh.shape[1]} ranks, {args.steps} steps in {seconds:.1f} s")
    ht.print0(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")

    for question in ("2+2=", "7+8=", "9+4="):
        answer, _ = generate(model, encode(question), 2)
        ht.print0(question + "".join(ALPHABET[token] for token in answer))
    lines = ht.shard_tensor([encode(line) for line in LINES], mesh, [ht.Shard(0), ht.Replicate()])
    with ht.no_grad():
        wrong = (model(lines[:, :-1]).argmax(-1) != lines[:, 1:])[:, 3:].any(1)
    console.check("share of sums that it gets wrong", float(wrong.mean()), 0.1)


if __name__ == "__main__":
    main()
