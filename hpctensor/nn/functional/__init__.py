"""The layers as functions, with PyTorch's names and arguments."""

from hpctensor.nn.functional.activations import dropout, gelu, leaky_relu, relu, sigmoid, silu, tanh
from hpctensor.nn.functional.affine import linear
from hpctensor.nn.functional.attention import scaled_dot_product_attention
from hpctensor.nn.functional.bags import embedding_bag
from hpctensor.nn.functional.binary_losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
)
from hpctensor.nn.functional.convolutions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from hpctensor.nn.functional.embeddings import embedding
from hpctensor.nn.functional.exponentials import log_softmax, softmax
from hpctensor.nn.functional.images import interpolate, pad
from hpctensor.nn.functional.losses import cross_entropy, l1_loss, mse_loss, nll_loss
from hpctensor.nn.functional.norms import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
)
from hpctensor.nn.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "batch_norm", "binary_cross_entropy", "binary_cross_entropy_with_logits", "conv1d", "conv2d",
    "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cross_entropy",
    "dropout", "embedding", "embedding_bag",
    "gelu", "group_norm", "instance_norm", "interpolate", "l1_loss",
    "layer_norm", "leaky_relu", "linear", "log_softmax", "max_pool1d", "max_pool2d", "max_pool3d",
    "mse_loss", "nll_loss", "pad", "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid",
    "silu", "softmax", "tanh",
]  # fmt: skip
