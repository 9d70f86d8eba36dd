"""Greedy decoding by a Llama with SmolLM2-135M's sizes and random weights, against PyTorch."""

import numpy as np

import hpctensor as ht
from hpctensor.examples.llama_model import Config, Llama, plan
from hpctensor.examples.transformer import Cache
from tests.benchmarks.harness import close, ours, peer, row

FREQUENCIES = tuple(1e5 ** (-np.arange(32) / 32))
CONFIG, PROMPT = Config(49152, 8192, 576, 1536, 30, 9, 3, FREQUENCIES), 32


def weight(name, shape):
    values = np.random.default_rng(list(name.encode())).random(shape, np.float32)
    return values + 0.5 if len(shape) == 1 else (values - 0.5) * 0.1


def decoding(forward):
    """Return the step, and the logits of the first. The cache grows, so no two steps have one shape."""
    logits = forward(list(range(PROMPT)))

    def step():
        nonlocal logits
        logits = forward([int(logits.argmax())])
        return logits

    return step, step()


def with_tensors(jit):
    mesh = ht.init_mesh(dim_names=["tensor"])
    with ht.nn.init.skipped():
        model = ht.shard_layer(Llama(CONFIG), mesh, plan(CONFIG, "tensor"))
    for name, p in model.named_parameters():
        p.data = ht.shard_tensor(weight(name, p.shape), placements=p.spec)
    call, cache = ht.no_grad()(ht.jit(model) if jit else model), Cache()
    step, logits = decoding(lambda ids: call(ht.asarray([ids]), cache)[0, 0])
    return step, logits.local


def with_torch():
    """Bare functions, which spare PyTorch the time of the transformers library's modules."""
    import torch
    from torch.nn import functional as F

    c, keys, values, seen = CONFIG, {}, {}, 0
    shapes = {
        "input_layernorm": (c.width,), "self_attn.q_proj": (c.width, c.width),
        "self_attn.k_proj": (c.groups * c.head, c.width), "self_attn.v_proj": (c.groups * c.head, c.width),
        "self_attn.o_proj": (c.width, c.width), "post_attention_layernorm": (c.width,),
        "mlp.gate_proj": (c.hidden, c.width), "mlp.up_proj": (c.hidden, c.width),
        "mlp.down_proj": (c.width, c.hidden),
    }  # fmt: skip

    def tensor(name, shape):
        return torch.from_numpy(weight(f"model.{name}.weight", shape))

    layers = [[tensor(f"layers.{i}.{k}", v) for k, v in shapes.items()] for i in range(c.layers)]
    table, last_norm = tensor("embed_tokens", (c.vocabulary, c.width)), tensor("norm", (c.width,))

    def norm(x, scale):
        return F.rms_norm(x, scale.shape, scale, c.eps)

    @torch.inference_mode()
    def forward(ids):
        nonlocal seen
        x, n = F.embedding(torch.tensor([ids]), table), len(ids)
        angles = torch.from_numpy(np.outer(np.arange(seen, seen + n), FREQUENCIES))
        cos, sin, seen = angles.cos().float(), angles.sin().float(), seen + n
        cos, sin = torch.hstack([cos, cos]), torch.hstack([-sin, sin])
        for i, (norm1, *qkv, out, norm2, gate, up, down) in enumerate(layers):
            h = norm(x, norm1)
            q, k, v = (F.linear(h, w).view(1, n, -1, c.head).transpose(1, 2) for w in qkv)
            q, k = (y * cos + y.roll(c.head // 2, -1) * sin for y in (q, k))
            if i in keys:
                k, v = torch.cat([keys[i], k], 2), torch.cat([values[i], v], 2)
            keys[i], values[i] = k, v
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=n > 1, enable_gqa=True)
            x = x + F.linear(mixed.transpose(1, 2).reshape(1, n, -1), out)
            h = norm(x, norm2)
            x = x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)
        return F.linear(norm(x[0, -1], last_norm), table)

    return decoding(forward)


for jit in (False, True):
    row(
        "decoding a token, Llama of 135M float32" + ", jit" * jit,
        ours(with_tensors, jit),
        peer("PyTorch", with_torch, ranks=1, threads=2, spins=True, target=1.2 if jit else None),
        check=close(atol=1e-4),
    )
