"""A set abstraction's first layer, through the tensor of all groups."""

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Linear

from wscnet_cuda.reference.group import group
from wscnet_cuda.reference.norm_act import norm_act


def group_conv(
    features: Tensor,
    indices: Tensor,
    offsets: Tensor,
    linear: Linear,
    norm: BatchNorm1d,
    negative_slope: float = 0.0,
) -> Tensor:
    """See `wscnet_cuda.ops.group_conv`."""
    inputs = torch.cat([offsets, group(features, indices)], dim=3)
    return norm_act(linear(inputs), None, norm, negative_slope)
