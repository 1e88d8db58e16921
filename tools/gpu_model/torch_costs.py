"""The rules that estimate an operation's bytes, and the launches of torch's own operations."""

import math
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

# These only allocate or change metadata. Other views are recognised by their schema.
_FREE_OPERATIONS = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "lift_fresh", "resize_", "set_", "sym_size", "is_same_size", "promote_types"),
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "detach_", "as_strided_"),
}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
# cuBLAS splits a long inner dimension among blocks, and sums their results in a second kernel.
_MIN_SPLIT_DEPTH = 4096
# Tensors per launch of torch's multi_tensor_apply, by the number of tensor lists.
_TENSORS_PER_LAUNCH = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}


def _get_tensors(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def is_free(operation: OpOverload) -> bool:
    """Return whether `operation` is a view, an allocation or a profiler annotation."""
    name = operation.overloadpacket.__name__
    return operation.is_view or name in _FREE_OPERATIONS or operation.namespace == "profiler"


def count_bytes(*trees: Any) -> int:
    """Return the bytes of all tensors in `trees`. A broadcast dimension counts once."""
    return sum(
        tensor.element_size()
        * math.prod(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in _get_tensors(trees)
    )


def estimate_launches(operation: OpOverload, arguments: tuple, result: Any) -> int:
    """Return the kernels that torch would launch on a GPU. Copies and memsets count as kernels."""
    name = operation.overloadpacket.__name__
    if not any(tensor.numel() for tensor in _get_tensors(arguments if result is None else result)):
        return 0
    if name.startswith(("_foreach_", "_fused_")):
        lists = [each for each in arguments if isinstance(each, list) and _get_tensors(each)]
        list_count = len(lists) + (result is not None and name != "_foreach_norm")
        list_count -= name.startswith("_fused_")  # the step counts are passed separately
        launch_count = math.ceil(len(lists[0]) / _TENSORS_PER_LAUNCH[min(list_count, 5)])
        return launch_count + 2 * (name == "_foreach_norm")  # which zeroes and sums partial results
    if name in _PRODUCTS:
        return 1 + (_get_tensors(arguments)[-1].shape[-2] >= _MIN_SPLIT_DEPTH)
    return 1
