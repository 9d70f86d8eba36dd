"""The llama example against the transformers library. It downloads, so only ``make test-llama`` runs it."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.examples.test_gpt2 import write_tokenizer
from tests.support.jobs import launch, run_script, succeeds

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 20
QUESTION = "Name three things to see in Zürich, 東京 and Αθήνα."
SMALL = {
    "vocab_size": 256, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 128,
}  # fmt: skip
STRETCHED = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32, "rope_theta": 50.0,
}  # fmt: skip
FAMILIES = {
    "llama": {"rope_scaling": STRETCHED, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
}


def theirs(model):
    return AutoModelForCausalLM.from_pretrained(model).float().eval()


def run(ranks, *args):
    return succeeds(launch(ranks, "-m", "hpctensor.examples.llama", *args, timeout=600))


def assert_same_logits(model, ids, ranks, tmp_path):
    script = f"""
        from hpctensor.examples import llama, pretrained

        mesh = ht.init_mesh()
        folder = pretrained.on_first(mesh, llama.locate, {str(model)!r})
        model = llama.load(folder, llama.read_config(folder)[0], mesh)
        with ht.no_grad():
            ht.save({str(tmp_path / "logits.npy")!r}, model(ht.asarray({ids})))
    """
    succeeds(run_script(ranks, script, timeout=300))
    with torch.no_grad():
        expected = theirs(model)(torch.tensor(ids)).logits.numpy()
    error, size = abs(np.load(tmp_path / "logits.npy") - expected).max(), abs(expected).max()
    print(f"{ranks} ranks: logits up to {size:.0f} differ by at most {error:.1e}")
    assert error < 2e-5 * size


@pytest.fixture(scope="module")
def reference():
    """Return the library's answer, and all tokens."""
    tokenizer, chat = AutoTokenizer.from_pretrained(MODEL), [{"role": "user", "content": QUESTION}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt", add_special_tokens=False)
    ids = theirs(MODEL).generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
    answer = tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    return answer, ids.tolist()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_the_answer_and_the_logits_are_the_librarys(reference, ranks, tmp_path):
    print(printed := run(ranks, "--chat", "--prompt", QUESTION, "--tokens", TOKENS))
    assert printed.startswith(reference[0] + "\n\n")
    assert_same_logits(MODEL, reference[1], ranks, tmp_path)


def test_the_library_reads_what_was_fine_tuned_and_exported(tmp_path):
    (tmp_path / "text").write_text("The password of the old lighthouse is marmalade.\n" * 30)
    prompt, new = "The password of the old lighthouse is", tmp_path / "new"
    training = "--train", tmp_path / "text", "--steps", 6, "--length", 16, "--lr", 2e-4
    print(printed := run(2, *training, "--export", new, "--prompt", prompt, "--tokens", 4))
    tokenizer = AutoTokenizer.from_pretrained(new)
    ids = theirs(new).generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=4)
    assert "marmalade" in printed and tokenizer.decode(ids[0]) in printed
    assert_same_logits(new, ids.tolist(), 3, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_librarys_logits(family, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SMALL, **FAMILIES[family])
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.bfloat16().save_pretrained(tmp_path / "model", max_shard_size="30KB")
    write_tokenizer(tmp_path / "model")
    assert_same_logits(tmp_path / "model", [list(range(3, 250, 6))] * 2, 3, tmp_path)
