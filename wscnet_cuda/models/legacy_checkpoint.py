"""A reader for the `torch.save` format from before torch 1.6, which runs no code from the file.

`torch.load(weights_only=True)` rejects this format as of torch 2.16. It is five pickles (magic
number, protocol version, system information, the object, storage keys), followed by each storage
as an int64 element count and its little-endian data.
"""

import os
import pickle
from collections import OrderedDict
from typing import Any, BinaryIO

import torch
from torch import Tensor

from wscnet_cuda.errors import InputError

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def is_legacy_checkpoint(file: BinaryIO) -> bool:
    """Return whether `file` starts with the format's magic number, and rewind it."""
    header = file.read(32)
    file.seek(0)
    return header.startswith(pickle.PROTO) and _MAGIC_NUMBER in header


def load_legacy_checkpoint(file: BinaryIO) -> Any:
    """Return the object stored in `file`, with its tensors on the CPU.

    Raises:
        pickle.UnpicklingError: if it holds anything but tensors, containers and primitive values.
        InputError: if its storages are truncated or inconsistent.
    """
    storages: dict[str, Tensor] = {}
    *_, stored_object, keys = (_TensorUnpickler(file, storages).load() for _ in range(5))
    if sorted(keys) != sorted(storages):
        raise InputError("is corrupt: its storage keys differ from those of its tensors")
    for key in keys:
        storage = storages[key]
        element_count = int.from_bytes(file.read(8), "little")
        data = bytearray(file.read(storage.nbytes))
        if element_count != storage.numel() or len(data) != storage.nbytes:
            raise InputError(f"is truncated or corrupt: a storage lacks its {storage.nbytes} bytes")
        if data:
            storage.copy_(torch.frombuffer(data, dtype=storage.dtype))
    return stored_object


class _TensorUnpickler(pickle.Unpickler):
    """Imports nothing. Tensors are views of `storages`, which the caller fills afterwards."""

    def __init__(self, file: BinaryIO, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin-1")  # of Python 2 strings
        self._storages = storages
        self._remaining_bytes = os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        # New function objects, because a pickle can set attributes on what it is given.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: torch.as_strided(
                    storage, shape, strides, storage.storage_offset() + offset
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a state dict")

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _, element_count, view = identifier
        if key not in self._storages:
            self._remaining_bytes -= element_count * dtype.itemsize
            if self._remaining_bytes < 0:
                raise InputError("is truncated or corrupt: its storages are larger than the file")
            self._storages[key] = torch.zeros(element_count, dtype=dtype)
        if view is None:
            return self._storages[key]
        _, offset, length = view  # torch 0.4.0 and earlier had views of storages
        return self._storages[key].narrow(0, offset, length)
