"""A kernel's registers, from nvcc, and the occupancy that they allow on sm_90."""

import math
import re
from pathlib import Path

from tests.emulator.build import get_object_name
from tests.emulator.recording import read_function_names
from tests.native import CSRC
from tests.ptxas import NVCC, read_resources

# Of one multiprocessor.
_MAX_WARP_COUNT, _MAX_BLOCK_COUNT, _SHARED_BYTES = 64, 32, 228 * 1024
_PARTITION_COUNT, _REGISTERS_PER_PARTITION = 4, 16384
# Allocation units, and the shared memory that CUDA reserves in each block.
_REGISTER_UNIT, _SHARED_UNIT, _RESERVED_SHARED_BYTES = 256, 128, 1024


def compute_occupancy(register_count: int, thread_count: int, shared_bytes: int) -> float:
    """Return the fraction of a multiprocessor's warps that resident blocks can occupy."""
    warp_count = math.ceil(thread_count / 32)
    warp_registers = math.ceil(32 * register_count / _REGISTER_UNIT) * _REGISTER_UNIT
    block_bytes = math.ceil((shared_bytes + _RESERVED_SHARED_BYTES) / _SHARED_UNIT) * _SHARED_UNIT
    block_count = min(
        _MAX_BLOCK_COUNT,
        _MAX_WARP_COUNT // warp_count,
        _REGISTERS_PER_PARTITION // warp_registers * _PARTITION_COUNT // warp_count,
        _SHARED_BYTES // block_bytes,
    )
    return block_count * warp_count / _MAX_WARP_COUNT


def shorten_signature(signature: str) -> str:
    """Return a kernel's name and template arguments, spelled alike for nvcc and the emulator."""
    name = re.sub(r"\(anonymous namespace\)::|\w+::|^void | \[clone .*\]$", "", signature)
    name = re.sub(r"\b(__nv_bfloat16|BFloat16)\b", "bf16", name)
    name = re.sub(r"\b(__half|Half)\b", "half", name).replace(" >", ">")
    depth = 0
    for index, character in enumerate(name):
        if character == "(" and depth == 0:
            return name[:index]
        depth += (character == "<") - (character == ">")
    return name


def read_register_counts(signatures: set[str], emulator_directory: Path) -> dict[str, int]:
    """Return the registers of the kernels with these emulated `signatures`; none without nvcc.

    Only the files whose traced objects define one of the kernels are compiled.
    """
    if NVCC is None:
        return {}
    counts = {}
    defined = {
        source: signatures.intersection(
            name
            for _, name in read_function_names(
                emulator_directory / get_object_name(source, "traced")
            )
        )
        for source in sorted(CSRC.glob("*/*.cu"))
    }
    read_resources([source for source, names in defined.items() if names])  # compiles in parallel
    for source, names in defined.items():
        if names:
            resources = {
                shorten_signature(name): each for name, each in read_resources([source]).items()
            }
            for name in names:
                if match := resources.get(shorten_signature(name)):
                    counts[name] = match.register_count
    return counts
