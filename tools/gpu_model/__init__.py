"""`make gpu-model`: the kernels, launches and memory traffic of a GPU training step."""
