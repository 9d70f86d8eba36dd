"""Generate text greedily with GPT-2's real weights, split over all ranks."""

import importlib.util
import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hpctensor as ht
from hpctensor import nn
from hpctensor.examples import console
from hpctensor.examples.transformer import GPT, Config, generate, plan

FILES = ("config.json", "tokenizer.json", "model.safetensors")
#: Settings that change the arithmetic, and the values that the model here implements.
EXPECTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}
#: The sublayers of a block, and their names in the file, which joins query, key and value.
IN_FILE = {
    "ln_1": ["attention_norm"],
    "attn.c_attn": ["attention.query", "attention.key", "attention.value"],
    "attn.c_proj": ["attention.out"],
    "ln_2": ["mlp_norm"],
    "mlp.c_fc": ["up"],
    "mlp.c_proj": ["down"],
}


def locate(model: str) -> Path:
    """Return the folder with a model's files, downloading them if it is a name on the hub."""
    is_folder = os.path.isdir(model)
    for module in ("safetensors", "tokenizers", *["huggingface_hub"] * (not is_folder)):
        if importlib.util.find_spec(module) is None:
            raise ValueError(f'needs {module}: pip install "hpctensor[gpt2]"')
    if not is_folder and (os.path.isabs(model) or model[:1] in ".~" or os.path.exists(model)):
        raise ValueError(f"{model!r} is not a folder")
    folder = Path(model)
    if not is_folder:
        from huggingface_hub import snapshot_download

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        # The settings come first, so that the weights of another kind of model are never fetched.
        for files in (FILES[:1], FILES):
            try:
                folder = Path(snapshot_download(model, allow_patterns=list(files)))
            except Exception as error:
                reason = " ".join(str(error).split())
                raise ValueError(
                    f"{model!r} is no folder, and can't be fetched: {reason}"
                ) from None
            read_config(folder)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ValueError(f"the model {model!r} lacks {' and '.join(missing)}")
    return folder


def read_config(folder: Path) -> tuple[Config, int | None]:
    """Return a model's sizes, and the token that ends a text."""
    path = folder / "config.json"
    try:
        given = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"can't read {path}: {error}") from None
    for key, values in EXPECTED.items():
        if given.get(key, values[0]) not in values:
            raise ValueError(f"{path} has {key} {given[key]!r}, but GPT-2 has {values[0]!r}")
    keys = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
    if bad := [key for key in keys if not (isinstance(given.get(key), int) and given[key] > 0)]:
        raise ValueError(f"{path} needs a positive integer for {', '.join(bad)}")
    vocabulary, context, width, heads, layers = (given[key] for key in keys)
    if width % heads:
        raise ValueError(f"in {path}, n_head must divide n_embd")
    hidden, eps = given.get("n_inner") or 4 * width, given.get("layer_norm_epsilon", 1e-5)
    return Config(vocabulary, context, width, heads, layers, hidden, eps), given.get("eos_token_id")


def read_tokenizer(folder: Path) -> Any:
    """Return a model's tokenizer, which works on UTF-8 bytes and so takes any language."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"can't read {folder / 'tokenizer.json'}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(tokenizer: Any, prompt: str, config: Config) -> list[int]:
    """Return a prompt's tokens, which must leave the model room for another."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise ValueError("the prompt is not valid UTF-8")
    ids: list[int] = tokenizer.encode(prompt).ids
    if not ids:
        raise ValueError("the prompt is empty")
    if len(ids) >= config.context:
        raise ValueError(
            f"the prompt is too long: it has {len(ids)} tokens, and the model takes {config.context - 1}"
        )
    if max(ids) >= config.vocabulary:
        raise ValueError(f"the tokenizer has more tokens than the model's {config.vocabulary}")
    return ids


def stored_layers(model: GPT) -> Iterator[tuple[str, list[nn.Module]]]:
    """Yield each layer's name in the file, and the layers that it fills."""
    yield "wte", [model.tokens]
    yield "wpe", [model.positions]
    yield "ln_f", [model.norm]
    for i, block in enumerate(model.blocks):
        for name, ours in IN_FILE.items():
            yield f"h.{i}.{name}", [block.get_submodule(part) for part in ours]


def load(folder: Path, config: Config, mesh: ht.ProcessMesh) -> GPT:
    """Build the model on a one-axis mesh. Each rank reads only its share of what is split."""
    with mesh, nn.init.skipped():
        model = ht.shard_layer(GPT(config), mesh, plan(config, mesh.dim_names[0]))
    path = folder / "model.safetensors"
    arrays = ht.io.describe(path)["arrays"]
    prefix = "" if "wte.weight" in arrays else "transformer."
    for name, layers in stored_layers(model):
        for key, first in layers[0].named_parameters():
            # The file has a Linear's weight as (in, out).
            turned = isinstance(layers[0], nn.Linear)
            like = first.data.T if turned else first.data
            stored, shape = (
                f"{prefix}{name}.{key}",
                (*like.shape[:-1], like.shape[-1] * len(layers)),
            )
            if arrays.get(stored, {}).get("shape") != shape:
                raise ValueError(
                    f"{path} lacks the {stored!r} of shape {shape} that config.json implies"
                )
            # Joined layers are read in even shares, and their heads then sent to their owners.
            layout = like.spec if len(layers) == 1 else like.placements
            values = ht.load(path, mesh, layout, name=stored)
            for layer, part in zip(layers, ht.split(values, len(layers), -1), strict=True):
                layer.get_parameter(key).data = part.T if turned else part
    return model.eval()


def main() -> None:
    """Continue the prompt, and check the cached logits against one full pass."""
    parser = console.Parser("gpt2", __doc__)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", metavar="NAME_OR_FOLDER", help="a GPT-2"
    )
    parser.add_argument(
        "--prompt", default="The best thing about a supercomputer is", metavar="TEXT", help="a text"
    )
    parser.add_argument("--tokens", type=console.at_least(1), default=30, help="the most to add")
    args = parser.parse_args()

    mesh = ht.init_mesh(dim_names=["tensor"], device=args.device)
    found: Any = None
    if mesh.rank == 0:
        try:
            folder = locate(args.model)
            (config, stop), tokenizer = read_config(folder), read_tokenizer(folder)
            found = folder, config, stop, encode(tokenizer, args.prompt, config)
        except (ValueError, OSError) as error:
            found = str(error)
    if isinstance(found := mesh.comm.bcast(found), str):
        parser.error(found)
    folder, config, stop, prompt = found
    try:
        if not all(mesh.comm.allgather((folder / "model.safetensors").is_file())):
            raise ValueError(f"not every rank can see {folder}: put it on a shared file system")
        model = load(folder, config, mesh)
    except (ValueError, OSError) as error:
        parser.error(str(error))

    start = time.perf_counter()
    made, logits = generate(model, prompt, min(args.tokens, config.context - len(prompt)), stop)
    seconds = time.perf_counter() - start
    if mesh.rank == 0:
        print(args.prompt + tokenizer.decode(made), end="\n\n", flush=True)
    ht.print0(
        f"{len(made)} tokens on {mesh.size} rank{'s' * (mesh.size > 1)}: {len(made) / seconds:.1f} a second"
    )
    with ht.no_grad():
        full = model(ht.asarray([prompt + made[:-1]]))[0, len(prompt) - 1 :]
    error_size = float(abs(logits - full).max() / abs(full).max())
    console.check("cached logits against a full pass, relative", error_size, 1e-4)


if __name__ == "__main__":
    main()
