from __future__ import annotations

import io
import math
import pickle
import pickletools
from typing import Any

import numpy as np

from plaintrain.messages import UserError


class ArraysOnly(pickle.Unpickler):
    """A pickle may call whatever it can name. This one can name only what rebuilds numpy arrays and numbers."""

    class Array(np.ndarray):
        def __setstate__(self, state: Any) -> None:
            if math.prod(state[1]) > len(state[4]):  # numpy would make room for the claim before looking
                raise UserError(f"an array claims the shape {state[1]}, which is more than it holds")
            super().__setstate__(state)

    @staticmethod
    def array_from_bytes(data: bytes, dtype: np.dtype, shape: tuple, order: Any) -> np.ndarray:
        return np.frombuffer(data, dtype).reshape(shape, order=order)

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.ndarray": "ndarray",  # only ever passed along; the real class can be made to read any address
            "numpy.dtype": np.dtype,
            "numpy.core.multiarray._reconstruct": lambda *_: self.Array(0),
            "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
            "numpy.core.numeric._frombuffer": self.array_from_bytes,
        }
        if (key := f"{module.replace('._core', '.core')}.{name}") not in allowed:
            raise UserError(f"it names {module}.{name}, which could run code; only plain data and arrays are read")
        return allowed[key]


def unpickle(data: bytes, where: object) -> Any:
    """Plain data and numpy arrays. A dry run comes first, since the real reader believes any size it is told."""
    stream = io.BytesIO(data)
    try:
        for operation, argument, _ in pickletools.genops(stream):
            if operation.name.endswith(("PUT", "FRAME")) and argument > len(data):  # type: ignore[operator]
                raise ValueError(f"it claims a size of {argument}")
        return ArraysOnly(stream := io.BytesIO(data)).load()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{where}, byte {stream.tell()}: cannot be read as a pickle ({error})") from error
