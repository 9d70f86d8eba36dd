"""Generate text greedily with GPT-2's real weights, split over all ranks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hpctensor as ht
from hpctensor import nn
from hpctensor.examples import pretrained
from hpctensor.examples.pretrained import encode, read_tokenizer
from hpctensor.examples.transformer import GPT, Config, plan

#: The files that a model must have. Released programs may read this name.
FILES = (*pretrained.SETTINGS[:2], pretrained.WEIGHTS)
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
    return pretrained.locate(model, read_config, "gpt2")


def read_config(folder: Path) -> tuple[Config, int | None]:
    """Return a model's sizes, and the token that ends a text."""
    given = pretrained.read_json(path := folder / "config.json")
    pretrained.check_settings(path, given, EXPECTED, "GPT-2")
    keys = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
    vocabulary, context, width, heads, layers = pretrained.sizes(path, given, *keys)
    if width % heads:
        raise ValueError(f"in {path}, n_head must divide n_embd")
    hidden, eps = given.get("n_inner") or 4 * width, given.get("layer_norm_epsilon", 1e-5)
    return Config(vocabulary, context, width, heads, layers, hidden, eps), given.get("eos_token_id")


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
    weights = pretrained.Weights(folder, mesh)
    prefix = "" if "wte.weight" in weights.arrays else "transformer."
    for name, layers in stored_layers(model):
        for key, first in layers[0].named_parameters():
            # The file has a Linear's weight as (in, out).
            turned = isinstance(layers[0], nn.Linear)
            like = first.data.T if turned else first.data
            shape = (*like.shape[:-1], like.shape[-1] * len(layers))
            # Joined layers are read in even shares, and their heads then sent to their owners.
            layout = like.spec if len(layers) == 1 else like.placements
            values = weights.read(f"{prefix}{name}.{key}", shape, layout)
            for layer, part in zip(layers, ht.split(values, len(layers), -1), strict=True):
                layer.get_parameter(key).data = part.T if turned else part
    return model.eval()


def main() -> None:
    """Continue the prompt, and check the cached logits against one full pass."""
    parser = pretrained.parser_for("gpt2", __doc__, "distilbert/distilgpt2", "a GPT-2")
    args = parser.parse_args()
    mesh = ht.init_mesh(dim_names=["tensor"], device=args.device)

    def prepare() -> tuple[Any, ...]:
        folder = locate(args.model)
        (config, stop), tokenizer = read_config(folder), read_tokenizer(folder)
        return folder, config, stop, tokenizer, encode(tokenizer, args.prompt, config)

    try:
        folder, config, stop, tokenizer, prompt = pretrained.on_first(mesh, prepare)
        model = load(folder, config, mesh)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    pretrained.continue_prompt(
        model, prompt, args.tokens, stop, lambda made: args.prompt + tokenizer.decode(made)
    )


if __name__ == "__main__":
    main()
