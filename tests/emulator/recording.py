"""Records an emulated library's launches, with memory counters from a sample of their blocks."""

import contextlib
import ctypes
import functools
import math
import subprocess
from ctypes import c_uint64


class _RecordingOptions(ctypes.Structure):
    _fields_ = [
        (name, c_uint64) for name in ("traced_block_count", "producer_count", "max_request_count")
    ]


class LaunchRecord(ctypes.Structure):
    """One launch. The counters, defined in runtime/tracer.h, are sums over the traced blocks."""

    _fields_ = [
        ("kernel_offset", c_uint64),
        ("grid", c_uint64 * 3),
        ("thread_count", c_uint64),
        ("shared_bytes", c_uint64),
        ("traced_block_count", c_uint64),
        ("finished_block_count", c_uint64),
        ("buffer_bytes", c_uint64),  # of the tensors and workspaces that traced blocks accessed
        ("global_requests", c_uint64),
        ("global_sectors", c_uint64),
        ("global_bytes", c_uint64),
        ("shared_requests", c_uint64),
        ("bank_conflicts", c_uint64),
    ]

    @property
    def block_count(self):
        return math.prod(self.grid)


@contextlib.contextmanager
def record_launches(library, traced_block_count=0, producer_count=0, max_request_count=0):
    """Yield a list that holds a `LaunchRecord` for each launch after the block.

    Calls inside the block do not write their results. The first `producer_count` launches run all
    blocks, unless that takes over `max_request_count` memory requests. Other launches run only
    `traced_block_count` random blocks. The counters need a library with the suffix "-traced".
    """
    options = _RecordingOptions(traced_block_count, producer_count, max_request_count)
    records = []
    library.start_recording(ctypes.byref(options))
    try:
        yield records
    finally:
        record_count = c_uint64()
        library.stop_recording.restype = ctypes.POINTER(LaunchRecord)
        first = library.stop_recording(ctypes.byref(record_count))
        records += map(LaunchRecord.from_buffer_copy, first[: record_count.value])


@functools.cache
def read_function_names(path):
    """Return (offset, demangled name) for each function in a library or an object file."""
    command = ["nm", "--defined-only", "--demangle", path]
    symbols = (
        line.split(" ", 2) for line in subprocess.check_output(command, text=True).splitlines()
    )
    return [(int(offset, 16), name) for offset, kind, name in symbols if kind in "tTW"]


def get_kernel_name(library, record):
    """Return the demangled signature of the kernel that `record` launched."""
    functions = read_function_names(library._name)
    return next(name for offset, name in functions if offset == record.kernel_offset)
