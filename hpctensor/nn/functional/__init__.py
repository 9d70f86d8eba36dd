"""The layers as functions, with PyTorch's names and arguments."""

from hpctensor.nn.functional.activations import dropout, gelu, leaky_relu, relu, sigmoid, silu, tanh
from hpctensor.nn.functional.affine import embedding, linear

__all__ = [
    "dropout", "embedding", "gelu", "leaky_relu", "linear", "relu", "sigmoid", "silu", "tanh",
]  # fmt: skip
