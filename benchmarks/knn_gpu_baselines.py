"""Adapters for optional GPU kNN libraries. Each returns a call that indexes and searches."""

import os

import torch
from torch import Tensor

from benchmarks.case import Run


def prepare_flashlib(points: Tensor, k: int, dtype: torch.dtype) -> Run:
    """Search `points (B, N, C)` in `dtype`. The conversion is not timed."""
    from flashlib import flash_knn

    points = points.to(dtype)
    return lambda: flash_knn(points, points, k, return_distances=False)


def prepare_cupy_knn(points: Tensor, k: int) -> Run:
    """Search the one cloud in `points (1, N, 3)`."""
    import cupy
    from cupy_knn import LBVHIndex

    cloud = cupy.from_dlpack(points[0])
    index = LBVHIndex(leaf_size=32, compact=True, shrink_to_fit=True, sort_queries=True)
    index.build(cloud)
    index.prepare_knn_default(k)

    def search() -> list[Tensor]:
        index.build(cloud)
        return [torch.from_dlpack(index.query_knn(cloud)[0].view(cupy.int32))]

    return search


def prepare_jz_tree(points: Tensor, k: int) -> Run:
    """Search the one cloud in `points (1, N, 3)`."""
    # By default JAX reserves 75% of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    from jztree.knn import knn

    cloud = jax.dlpack.from_dlpack(points[0])
    return lambda: [torch.from_dlpack(knn.jit(cloud, k=k)[1].block_until_ready())]
