"""The gpt2 example on a tiny model that is written here, against GPT-2 in plain NumPy."""

import json
import sys

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.examples import gpt2
from hpctensor.examples.transformer import generate
from tests.support.jobs import launch, succeeds

WIDTH, HEADS = 8, 2
CONFIG = {"vocab_size": 256, "n_positions": 24, "n_embd": WIDTH, "n_head": HEADS, "n_layer": 2}
SHAPES = {
    "ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH),
    "ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH),
}  # fmt: skip


def weights():
    layers = {"ln_f": (WIDTH,), **{f"h.{i}.{k}": v for i in range(2) for k, v in SHAPES.items()}}
    shapes = {"wte.weight": (256, WIDTH), "wpe.weight": (24, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {name: random.normal(0, 0.7, shape).astype("f4") for name, shape in shapes.items()}


def reference(ids):
    """Return the logits at each token."""
    w, n = weights(), len(ids)

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids].astype(float) + w["wpe.weight"][:n]
    for h in ("h.0", "h.1"):
        q, k, v = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").T.reshape(3, HEADS, -1, n).mT
        p = np.tril(np.exp(q @ k.mT / np.sqrt(WIDTH / HEADS)))
        x = x + linear(np.hstack(p / p.sum(2, keepdims=True) @ v), f"{h}.attn.c_proj")
        u = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        u = u * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3))) / 2
        x = x + linear(u, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


def greedy(ids, count):
    return greedy([*ids, int(reference(ids)[-1].argmax())], count - 1) if count else ids


def write_tokenizer(folder):
    """Each byte is a token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def write(folder, prefix="transformer.", **changes):
    from safetensors.numpy import save_file

    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps({**CONFIG, **changes}))
    save_file({prefix + k: v for k, v in weights().items()}, folder / "model.safetensors")
    return folder


@pytest.mark.mpi
def test_cached_generation_matches_numpy(line, tmp_path):
    folder = line.comm.bcast(write(tmp_path, prefix="") if line.rank == 0 else None)
    model, ids = gpt2.load(folder, gpt2.read_config(folder)[0], line), greedy([5, 200, 31], 3)
    held = line.comm.allreduce(model.blocks[0].attention.key.weight.local.size)
    assert held == WIDTH * WIDTH and model.head.weight is model.tokens.weight
    with ht.profile() as p:
        made, logits = generate(model, ids[:3], 3)
    assert made == ids[3:]
    assert "all_gather" not in p.collectives
    np.testing.assert_allclose(logits.numpy(), reference(ids)[2:-1], atol=2e-4)
    assert generate(model, ids[:3], 3, stop=made[0])[0] == made[:1]


def run(ranks, folder, *args):
    return launch(ranks, "-m", "hpctensor.examples.gpt2", "--model", folder, *args)


def test_it_continues_any_language_until_the_context_is_full(tmp_path):
    prompt, tokenizer = "東京 é🙂 привет"[:9], gpt2.read_tokenizer(write(tmp_path))
    ids = tokenizer.encode(prompt).ids
    job = run(2, tmp_path, "--prompt", prompt)
    text = tokenizer.decode(greedy(ids, 24 - len(ids)))
    assert succeeds(job).startswith(text.replace("\r", "\n") + "\n\n")


@pytest.mark.parametrize(
    ("changes", "prompt", "text"),
    [({}, "", "the prompt is empty"), ({"n_layer": 3}, "a", "lacks the 'transformer.h.2.ln_1")],
)
def test_an_error_is_reported_once(tmp_path, changes, prompt, text):
    job = run(2, write(tmp_path, **changes), "--prompt", prompt)
    assert (job.returncode, job.stderr.count(text)) == (2, 1)
    assert "Traceback" not in job.stderr


def test_bad_prompts_and_files_are_refused(tmp_path):
    config, tokenizer = gpt2.read_config(write(tmp_path))[0], gpt2.read_tokenizer(tmp_path)
    for prompt, text in [("é" * 12, "it has 24 tokens, .* takes 23"), ("\udcff", "UTF-8")]:
        with pytest.raises(ValueError, match=text):
            gpt2.encode(tokenizer, prompt, config)
    for key, value in [("model_type", "bert"), ("n_head", 3), ("n_embd", None)]:
        with pytest.raises(ValueError, match=key):
            gpt2.read_config(write(tmp_path, **{key: value}))
    for name, read in [("config.json", gpt2.read_config), ("tokenizer.json", gpt2.read_tokenizer)]:
        (tmp_path / name).write_text("[1")
        with pytest.raises(ValueError, match=f"can't read .*{name}"):
            read(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    for path, text in [(tmp_path, "lacks model.safetensors"), (tmp_path / "no", "not a folder")]:
        with pytest.raises(ValueError, match=text):
            gpt2.locate(str(path))


def test_a_missing_model_or_extra_is_named(monkeypatch):
    def refuse(name, **options):
        raise OSError("404:\nnot found")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(ValueError, match=r"'no/model' is no folder, .* 404: not found"):
        gpt2.locate("no/model")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ValueError, match=r"needs tokenizers: .*\[gpt2\]"):
        gpt2.locate("no/model")
