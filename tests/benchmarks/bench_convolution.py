"""Convolutions, forward and backward, and a ResNet-18's training step, against PyTorch on two threads."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, ours, peer, row


def resnet18(nn):
    """Return the network of He et al. (2015), from either library's layers."""

    def normed(inputs, outputs, size, stride):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            first, second = normed(inputs, outputs, 3, stride), normed(outputs, outputs, 3, 1)
            self.body, self.relu = nn.Sequential(*first, nn.ReLU(True), *second), nn.ReLU(True)
            self.skip = nn.Sequential(*normed(inputs, outputs, 1, stride) if stride > 1 else ())

        def forward(self, x):
            y = self.body(x)
            y += self.skip(x)
            return self.relu(y)

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*normed(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def library(name, dim):
    """Return a library, and the function that makes its tensors. Ours are sharded along a dim."""
    if name == "hpctensor":
        return ht, lambda values: ht.shard_tensor(values, placements=[ht.Shard(dim)])
    import torch

    torch.set_num_threads(2)
    return torch, torch.tensor


def initialised(model, lib):
    """Give the weights the same values in both libraries, and the biases zero."""
    rng, state = np.random.default_rng(0), model.state_dict()
    for name, p in model.named_parameters():
        if p.ndim > 1:
            scale = np.float32(np.prod(p.shape[1:]) ** -0.5)
            state[name] = lib.asarray(rng.standard_normal(p.shape, np.float32) * scale)
        elif name.endswith("bias"):
            state[name] = lib.zeros_like(p)
    model.load_state_dict(state)
    return model


def training(name):
    lib, tensor = library(name, 0)
    rng, model = np.random.default_rng(1), initialised(resnet18(lib.nn), lib)
    x = tensor(rng.standard_normal((16, 3, 224, 224), np.float32))
    y = tensor(rng.integers(0, 1000, 16))
    optimizer = lib.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step():
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    losses = [step(), step()]
    return step, np.array([] if COMM.rank else losses)


def layer(name, make, shape, dim):
    lib, tensor = library(name, dim)
    model = initialised(make(lib.nn), lib)
    x, g = map(tensor, np.random.default_rng(1).standard_normal((2, *shape), np.float32))
    x.requires_grad_()

    def step():
        x.grad = None
        model.zero_grad()
        y = model(x)
        y.backward(g)
        return y

    made = step().detach(), x.grad, model.weight.grad
    whole = [tensor.numpy() for tensor in made]
    return step, [values[: 0 if COMM.rank else None] for values in whole]


def alike(mine, theirs):
    for a, b in zip(mine, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * abs(b).max())


def beside_pytorch(work, side, *args, target, check):
    theirs = peer("PyTorch", side, "torch", *args, ranks=1, threads=2, spins=True, target=target)
    row(work, ours(side, "hpctensor", *args), theirs, check=check)


beside_pytorch(
    "ResNet-18 step with SGD, 16 x 224² float32",
    training,
    target=1.1,
    check=lambda mine, theirs: np.testing.assert_allclose(mine, theirs, 1e-3),
)
beside_pytorch(
    "depthwise 7 x 7 convolution and backward, 16 x 96 x 56² float32",
    layer, lambda nn: nn.Conv2d(96, 96, 7, padding=3, groups=96), (16, 96, 56, 56), 0,
    target=1.5, check=alike,
)  # fmt: skip
beside_pytorch(
    "3-D convolution and backward over sharded space, 2 x 16 x 48³ float32",
    layer, lambda nn: nn.Conv3d(16, 16, 3, padding=1), (2, 16, 48, 48, 48), 2,
    target=1.5, check=alike,
)  # fmt: skip
