"""Generate from a published Llama-style model, fine-tune it and export it, split over all ranks."""

import argparse
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import hpctensor as ht
from hpctensor.examples import console, llama_files, pretrained
from hpctensor.examples.llama_files import export, load, read_config
from hpctensor.examples.llama_model import Config, Llama
from hpctensor.nn import functional as F


def locate(model: str) -> Path:
    """Return the folder with a model's files, downloading them if it is a name on the hub."""
    return pretrained.locate(model, read_config, "llama")


def read_corpus(path: Path, tokenizer: Any, config: Config) -> "np.ndarray[Any, Any]":
    """Return the tokens of a text file."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8, so save it as that: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters, as UTF-16 does: save it as UTF-8")
    ids = pretrained.tokens_of(tokenizer, text, config.vocabulary)
    if len(ids) < 2 or not text.strip():
        raise ValueError(f"{path} is too short to learn from")
    return np.array(ids)


def fine_tune(
    model: Llama, corpus: "np.ndarray[Any, Any]", steps: int, batch: int, length: int, lr: float
) -> list[float]:
    """Train every weight to predict the next token in windows of a text. Return each step's loss."""
    mesh, length = model.lm_head.weight.mesh, min(length, len(corpus) - 1, model.config.context)
    optimizer, losses = ht.optim.AdamW(model.parameters(), lr, weight_decay=0), []
    choices = np.random.default_rng(0)  # The same on every rank.
    for _ in console.progress(range(steps), mesh, "fine-tuning"):
        starts = choices.integers(len(corpus) - length, size=(batch, 1))
        windows = ht.shard_tensor(corpus[starts + np.arange(length + 1)], mesh, [ht.Replicate()])
        # The logits stay split by vocabulary: ranks exchange only a few numbers for each token.
        logits = model(windows[:, :-1]).reshape(batch * length, -1)
        loss = F.cross_entropy(logits, windows[:, 1:].reshape(-1))
        loss.backward()
        ht.optim.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(float(loss))
    return losses


def _rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, not {text}")
    return float(text)


def arguments() -> console.Parser:
    """Return the command line's parser."""
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser = pretrained.parser_for("llama", __doc__, model, "a Llama, Mistral, Qwen2 or Qwen3")
    add, count = parser.add_argument, console.at_least(1)
    add("--chat", action="store_true", help="ask the prompt as a question, by the chat template")
    add("--dtype", choices=("float32", "bfloat16"), default="float32", help="of the weights")
    add("--train", type=Path, metavar="FILE.txt", help="first fine-tune on this text, in UTF-8")
    add("--steps", type=count, default=20, help="of fine-tuning")
    add("--batch", type=count, default=2, help="windows in a step")
    add("--length", type=count, default=128, help="tokens in a window")
    add("--lr", type=_rate, default=5e-5, help="AdamW's learning rate")
    add("--export", type=Path, metavar="FOLDER", help="save the model as it is published")
    return parser


def main() -> None:
    """Continue the prompt, and check the cached logits against one full pass."""
    parser = arguments()
    args = parser.parse_args()
    mesh = ht.init_mesh(dim_names=["tensor"], device=args.device)

    def prepare() -> tuple[Any, ...]:
        folder = locate(args.model)
        (config, stop), tokenizer = read_config(folder), pretrained.read_tokenizer(folder)
        # A chat template brings its own special tokens.
        text = llama_files.as_chat(folder, args.prompt) if args.chat else args.prompt
        prompt = pretrained.encode(tokenizer, text, config, special=not args.chat)
        corpus = args.train and read_corpus(args.train, tokenizer, config)
        if args.export:
            llama_files.reserve(args.export)
        return folder, replace(config, dtype=args.dtype), stop, tokenizer, prompt, corpus

    try:
        folder, config, stop, tokenizer, prompt, corpus = pretrained.on_first(mesh, prepare)
        model = load(folder, config, mesh)
        if args.train:
            losses = fine_tune(model, corpus, args.steps, args.batch, args.length, args.lr)
            ht.print0(f"loss: {losses[0]:.3f} at the first step, and {losses[-1]:.3f} at the last")
            if not all(ht.isfinite(p).all() for p in model.parameters()):
                ht.print0("FAILED: the weights are no longer finite: lower --lr", file=sys.stderr)
                sys.exit(1)
        if args.export:
            export(model, folder, args.export)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    def text(made: list[int]) -> str:
        # Decoded apart from the prompt, the first word would lose its space in some tokenizers.
        return str(tokenizer.decode(made if args.chat else prompt + made))

    pretrained.continue_prompt(model, prompt, args.tokens, stop, text)


if __name__ == "__main__":
    main()
