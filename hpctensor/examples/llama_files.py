"""A published Llama-style model's files: its settings, its chat template, and its weights both ways."""

import json
import math
import shutil
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import hpctensor as ht
from hpctensor import nn
from hpctensor.examples import pretrained
from hpctensor.examples.llama_model import Config, Llama, plan
from hpctensor.examples.pretrained import read_json, sizes

#: Settings that change the arithmetic, and the values that the model here implements.
EXPECTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama", "mistral", "qwen2", "qwen3"),
    "hidden_act": ("silu", "swish"),
    "use_sliding_window": (False, None),
    "partial_rotary_factor": (1, None),
    "quantization_config": (None,),
}
_OF_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


def read_config(folder: Path) -> tuple[Config, list[int]]:
    """Return a model's sizes, and the tokens that end a text."""
    given = read_json(path := folder / "config.json")
    pretrained.check_settings(path, given, EXPECTED, "a Llama-style model")
    keys = "vocab_size max_position_embeddings hidden_size intermediate_size num_hidden_layers"
    *shape, heads = sizes(path, given, *keys.split(), "num_attention_heads")
    kind = given.get("model_type")
    usual = {
        "num_key_value_heads": heads,
        "head_dim": 128 if kind == "qwen3" else shape[2] // heads,
    }
    groups, head = sizes(path, {key: given.get(key) or usual[key] for key in usual}, *usual)
    if heads % groups or head % 2:
        raise ValueError(f"in {path}, num_key_value_heads must divide the heads, and 2 their size")
    biased = _OF_ATTENTION[: 3 if kind == "qwen2" else 4 * bool(given.get("attention_bias"))]
    biased += ("gate_proj", "up_proj", "down_proj") * bool(given.get("mlp_bias"))
    try:
        frequencies, eps = _frequencies(path, given, head), float(given.get("rms_norm_eps", 1e-6))
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"in {path}, a setting of rope or the norms is wrong: {error!r}") from None
    vocabulary, context, width, hidden, layers = shape
    config = Config(
        vocabulary, context, width, hidden, layers, heads, groups, frequencies, eps,
        bool(given.get("tie_word_embeddings")), biased, kind == "qwen3",
    )  # fmt: skip
    if kind == "mistral" and (given := {"sliding_window": 4096, **given})["sliding_window"]:
        config = replace(config, window=sizes(path, given, "sliding_window")[0])
    ends = {**given, **read_json(folder / "generation_config.json", optional=True)}
    return config, end if isinstance(end := ends.get("eos_token_id", []), list) else [end]


def _frequencies(path: Path, given: dict[str, Any], head: int) -> tuple[float, ...]:
    """Return the rotary frequencies. A model that was stretched to a longer context slows some."""
    rope = {
        "rope_theta": 1e4,
        **given,
        **(given.get("rope_scaling") or given.get("rope_parameters") or {}),
    }
    rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    known = {"rope_type": ("default", "linear", "llama3"), "partial_rotary_factor": (1, None)}
    pretrained.check_settings(path, rope, known, "the model here")
    found = float(rope["rope_theta"]) ** (-np.arange(0, head, 2) / head)
    if rope["rope_type"] == "linear":
        found /= rope["factor"]
    elif rope["rope_type"] == "llama3":  # By how often a pair turns within the first context.
        revolutions = found * rope["original_max_position_embeddings"] / (2 * math.pi)
        bounds = rope["low_freq_factor"], rope["high_freq_factor"]
        found *= np.interp(revolutions, bounds, (1 / rope["factor"], 1))
    return tuple(found.tolist())


def as_chat(folder: Path, question: str) -> str:
    """Return the text with which an instruction-tuned model is asked a question."""
    pretrained.require("llama", "jinja2")
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    settings = read_json(folder / "tokenizer_config.json", optional=True)
    own = folder / "chat_template.jinja"
    template = own.read_text("utf-8-sig") if own.is_file() else settings.get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template}.get("default")
    if not template:
        raise ValueError(f"--chat needs a chat template, and {folder} has none")

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    marks = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and value is not None
    }
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        return sandbox.from_string(template).render(
            messages=[{"role": "user", "content": question}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=refuse,
            strftime_now=datetime.now().strftime,
            **marks,
        )
    except Exception as error:  # A template is a program, and may raise anything.
        raise ValueError(f"the chat template in {folder} fails: {error}") from None


def load(folder: Path, config: Config, mesh: ht.ProcessMesh) -> Llama:
    """Build the model on a one-axis mesh. Each rank reads only its share of what is split."""
    weights = pretrained.Weights(folder, mesh)
    # Layers past the last in the files are never built: one that is missing is enough to report.
    layers = min(config.layers, len(weights.arrays))
    with mesh, nn.init.skipped():
        model = Llama(replace(config, layers=layers))
        ht.shard_layer(model, mesh, plan(config, mesh.dim_names[0]))
    for name, parameter in model.named_parameters():
        stored = weights.read(name, parameter.shape, parameter.spec)
        parameter.data = stored.astype(parameter.dtype, copy=False)
    # Older files also hold the rotary frequencies, which config.json gives.
    known = model.state_dict()
    if unused := [x for x in weights.arrays if x not in known and not x.endswith(".inv_freq")]:
        raise ValueError(
            f"{folder} has weights that config.json doesn't imply, such as {unused[0]!r}"
        )
    return model.eval()


def reserve(target: Path) -> None:
    """Make the folder that a model will be exported to. It must hold nothing that would be lost."""
    target.mkdir(parents=True, exist_ok=True)
    if any(target.iterdir()):
        raise ValueError(f"--export needs a new or empty folder, and {target} has files")


def export(model: Llama, source: Path, target: Path) -> None:
    """Write a model as it is published, in its own dtype. Each rank writes its share of the weights."""
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    ht.save(target / pretrained.WEIGHTS, weights)

    def copy_settings() -> None:
        for name in pretrained.SETTINGS[1:]:
            if (source / name).is_file():
                shutil.copyfile(source / name, target / name)
        dtype = np.dtype(model.config.dtype).name
        config = read_json(source / "config.json") | {"dtype": dtype, "torch_dtype": dtype}
        (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    pretrained.on_first(model.lm_head.weight.mesh, copy_settings)
