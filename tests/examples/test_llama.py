"""The llama example on a tiny model that is written here, against Llama in plain NumPy."""

import json
import re

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.examples import llama, llama_files, pretrained
from hpctensor.examples.transformer import generate
from tests.examples.test_gpt2 import write_tokenizer
from tests.support.jobs import launch, succeeds

WIDTH, HIDDEN, HEADS, GROUPS, HEAD = 12, 10, 6, 3, 4
CONFIG = {
    "model_type": "llama", "vocab_size": 256, "max_position_embeddings": 40, "hidden_size": WIDTH,
    "intermediate_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": HEADS,
    "num_key_value_heads": GROUPS, "head_dim": HEAD, "rope_theta": 100, "tie_word_embeddings": True,
}  # fmt: skip
SHAPES = {
    "input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,),
    "self_attn.q_proj": (HEADS * HEAD, WIDTH), "self_attn.k_proj": (GROUPS * HEAD, WIDTH),
    "self_attn.v_proj": (GROUPS * HEAD, WIDTH), "self_attn.o_proj": (WIDTH, HEADS * HEAD),
    "mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH), "mlp.down_proj": (WIDTH, HIDDEN),
}  # fmt: skip


def weights():
    shapes = {"embed_tokens": (256, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"layers.{i}.{k}": v for i in range(2) for k, v in SHAPES.items()}
    random = np.random.default_rng(0)
    return {f"model.{k}.weight": random.normal(0, 0.6, v).astype("f4") for k, v in shapes.items()}


def reference(ids, window=99):
    """Return the logits at each token. A rotary embedding multiplies pairs as complex numbers."""
    w, n = {k[6:-7]: v.astype(float) for k, v in weights().items()}, len(ids)
    turns = np.exp(1j * np.outer(range(n), 100 ** -(np.arange(0, HEAD, 2) / HEAD)))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * w[name]

    def heads(x, name):
        found = (x @ w[name].T).reshape(n, -1, HEAD).swapaxes(0, 1)
        return np.repeat(found, HEADS // len(found), 0)

    x = w["embed_tokens"][ids]
    for layer in ("layers.0", "layers.1"):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (heads(h, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        q, k = ((y[..., : HEAD // 2] + 1j * y[..., HEAD // 2 :]) * turns for y in (q, k))
        p = np.triu(np.tril(np.exp((q @ k.conj().mT).real / np.sqrt(HEAD))), 1 - window)
        x = x + np.hstack(p / p.sum(2, keepdims=True) @ v) @ w[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ w[f"{layer}.mlp.{name}_proj"].T for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[f"{layer}.mlp.down_proj"].T
    return norm(x, "norm") @ w["embed_tokens"].T


def write(folder, **changes):
    """Write the model in two files, as large ones are published."""
    from safetensors.numpy import save_file

    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({**CONFIG, **changes}))
    places = {name: f"model-{len(name) % 2}.safetensors" for name in weights()}
    for file in set(places.values()):
        save_file({k: v for k, v in weights().items() if places[k] == file}, folder / file)
    (folder / pretrained.INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.mpi
@pytest.mark.parametrize("window", [None, 3])
def test_cached_generation_matches_numpy(line, tmp_path, window):
    changes = {"model_type": "mistral", "sliding_window": window}
    folder = line.comm.bcast(write(tmp_path, **changes) if line.rank == 0 else None)
    model, prompt = llama.load(folder, llama.read_config(folder)[0], line), [5, 200, 31, 7]
    with ht.profile() as p:
        made, logits = generate(ht.jit(model) if window else model, prompt, 3)
    assert set(p.collectives) <= {"all_reduce"}
    expected = reference(prompt + made, window or 99)[3:-1]
    np.testing.assert_allclose(logits.numpy(), expected, atol=1e-4)


def run(ranks, folder, *args):
    return launch(ranks, "-m", "hpctensor.examples.llama", "--model", folder, *args)


def test_it_learns_a_text_and_exports_what_it_learnt(tmp_path):
    (text := tmp_path / "text.txt").write_bytes("\ufeff".encode() + "abcé\r\n".encode() * 20)
    training = "--train", text, "--steps", 60, "--lr", 0.03, "--length", 12
    asking = "--prompt", "abc", "--tokens", 9
    printed = succeeds(run(2, write(tmp_path), *training, *asking, "--export", tmp_path / "new"))
    first, last = map(float, re.findall(r"(\d+\.\d+) at the", printed))
    assert last < first / 10 and "abcé\nabcé\n" in printed
    assert succeeds(run(3, tmp_path / "new", *asking, "--dtype", "bfloat16")).startswith(
        "abcé\nabcé"
    )
    job = run(2, tmp_path, "--export", tmp_path / "new")
    assert (job.returncode, job.stderr.count("needs a new or empty folder")) == (2, 1)


def test_a_chat_template_frames_the_question(tmp_path):
    with pytest.raises(ValueError, match="needs a chat template"):
        llama_files.as_chat(tmp_path, "?")
    settings = {
        "bos_token": {"content": "<s>"},
        "chat_template": "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert llama_files.as_chat(tmp_path, "{{ 1 }} <é>") == "<s>[{{ 1 }} <é>]"
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('no users') }}")
    with pytest.raises(ValueError, match="fails: no users"):
        llama_files.as_chat(tmp_path, "?")


def test_bad_settings_and_texts_are_refused(tmp_path):
    for key, value, text in [
        ("model_type", "gemma", "has model_type 'gemma'"),
        ("num_key_value_heads", 4, "must divide"),
        ("hidden_size", "12", "positive integer for hidden_size"),
        ("rope_scaling", {"type": "yarn"}, "rope_type 'yarn'"),
        ("rope_scaling", {"rope_type": "llama3"}, "original_max_position_embeddings"),
        ("quantization_config", {"bits": 4}, "quantization_config"),
    ]:
        with pytest.raises(ValueError, match=text):
            llama.read_config(write(tmp_path, **{key: value}))
    config, tokenizer = llama.read_config(write(tmp_path))[0], pretrained.read_tokenizer(tmp_path)
    for content, text in [
        ("é".encode("latin-1"), "UTF-8"),
        (b"a\0b\0", "UTF-16"),
        (b" \n", "short"),
    ]:
        (tmp_path / "text").write_bytes(content)
        with pytest.raises(ValueError, match=text):
            llama.read_corpus(tmp_path / "text", tokenizer, config)
    (tmp_path / pretrained.INDEX).unlink()
    with pytest.raises(ValueError, match=r"lacks model\.safetensors"):
        llama.locate(str(tmp_path))


@pytest.mark.mpi
@pytest.mark.few_ranks
@pytest.mark.parametrize(
    ("layers", "text"),
    [(1, "doesn't imply, such as 'model.layers.1"), (10**9, "lacks the 'model.l")],
)
def test_weights_that_the_settings_dont_imply_are_refused(line, tmp_path, layers, text):
    folder = line.comm.bcast(write(tmp_path, num_hidden_layers=layers) if line.rank == 0 else None)
    with pytest.raises(ValueError, match=text):
        llama.load(folder, llama.read_config(folder)[0], line)
