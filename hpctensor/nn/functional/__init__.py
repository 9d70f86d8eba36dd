"""The layers as functions, with PyTorch's names and arguments."""

from hpctensor.nn.functional.activations import dropout, gelu, leaky_relu, relu, sigmoid, silu, tanh
from hpctensor.nn.functional.affine import linear
from hpctensor.nn.functional.attention import scaled_dot_product_attention
from hpctensor.nn.functional.bags import embedding_bag
from hpctensor.nn.functional.embeddings import embedding
from hpctensor.nn.functional.exponentials import log_softmax, softmax
from hpctensor.nn.functional.images import avg_pool2d, conv2d, interpolate, max_pool2d
from hpctensor.nn.functional.losses import cross_entropy, mse_loss
from hpctensor.nn.functional.norms import batch_norm, layer_norm, rms_norm

__all__ = [
    "avg_pool2d", "batch_norm", "conv2d", "cross_entropy", "dropout", "embedding",
    "embedding_bag", "gelu",
    "interpolate", "layer_norm", "leaky_relu", "linear", "log_softmax", "max_pool2d", "mse_loss",
    "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid", "silu", "softmax", "tanh",
]  # fmt: skip
