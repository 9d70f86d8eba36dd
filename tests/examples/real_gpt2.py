"""distilgpt2 against the transformers library. It downloads, so only ``make test-gpt2`` runs it."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

from tests.support.jobs import launch, run_script, succeeds

MODEL, TOKENS = "distilbert/distilgpt2", 20
PROMPT = "In Zürich, 東京 and Αθήνα, the weather is"


@pytest.fixture(scope="module")
def reference():
    """Return the library's text, its tokens, and the logits at each of them."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), GPT2LMHeadModel.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    with torch.no_grad():
        ids = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
        logits = model(ids).logits.numpy()
    return tokenizer.decode(ids[0], skip_special_tokens=True), ids.tolist(), logits


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_text_is_the_librarys(reference, ranks):
    args = ("--model", MODEL, "--prompt", PROMPT, "--tokens", TOKENS)
    printed = succeeds(launch(ranks, "-m", "hpctensor.examples.gpt2", *args, timeout=300))
    print(printed)
    assert printed.startswith(reference[0] + "\n\n")


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_logits_are_the_librarys(reference, ranks, tmp_path):
    _, ids, expected = reference
    script = f"""
        from hpctensor.examples import gpt2

        mesh = ht.init_mesh()
        folder = mesh.comm.bcast(gpt2.locate({MODEL!r}) if mesh.rank == 0 else None)
        model = gpt2.load(folder, gpt2.read_config(folder)[0], mesh)
        with ht.no_grad():
            ht.save({str(tmp_path / "logits.npy")!r}, model(ht.asarray({ids})))
    """
    succeeds(run_script(ranks, script, timeout=300))
    error = abs(np.load(tmp_path / "logits.npy") - expected).max()
    print(f"{ranks} ranks: logits up to {abs(expected).max():.0f} differ by at most {error:.1e}")
    assert error < 1e-3
