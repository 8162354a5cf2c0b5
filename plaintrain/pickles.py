"""Reading pickled data without letting it run code, or claim more memory than its size."""

import io
import math
import pickle
import pickletools
from typing import Any

import numpy as np

from plaintrain.messages import UserError


class ArraysOnly(pickle.Unpickler):
    """A pickle may call whatever it can name. This one can name only what rebuilds numpy arrays."""

    class Array(np.ndarray):
        def __setstate__(self, state: Any) -> None:
            shape = state[1]
            if math.prod(shape) > len(state[4]):  # numpy would make room before looking
                raise UserError(f"an array claims the shape {shape}, which is more than it holds")
            super().__setstate__(state)

    @staticmethod
    def array_from_bytes(data: bytes, dtype: np.dtype, shape: tuple, order: Any) -> np.ndarray:
        return np.frombuffer(data, dtype).reshape(shape, order=order)

    @staticmethod
    def bytes_from_text(text: str = "", _encoding: str = "latin1") -> bytes:
        """Protocols below 3 have no bytes, and spell each as a character."""
        return text.encode("latin1")

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.ndarray": "ndarray",  # only passed along; the real class can read any address
            "numpy.dtype": np.dtype,
            "numpy.core.multiarray._reconstruct": lambda *_: self.Array(0),
            "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
            "numpy.core.numeric._frombuffer": self.array_from_bytes,
            "_codecs.encode": self.bytes_from_text,
            "__builtin__.bytes": self.bytes_from_text,
        }
        key = f"{module.replace('._core', '.core')}.{name}"
        if key not in allowed:
            problem = f"it names {module}.{name}, which could run code"
            raise UserError(f"{problem}; only plain data and arrays are read")
        return allowed[key]


def unpickle(data: bytes, where: object) -> Any:
    """Plain data and numpy arrays. A dry run comes first, as the real reader believes any size."""
    stream = io.BytesIO(data)
    try:
        for operation, size, _ in pickletools.genops(stream):
            if operation.name.endswith(("PUT", "FRAME")) and isinstance(size, int) and size > len(data):
                raise ValueError(f"it claims a size of {size}")
        stream.seek(0)
        return ArraysOnly(stream, encoding="latin1").load()  # as Python 2 wrote arrays
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{where}, byte {stream.tell()}: cannot be read as a pickle ({error})") from error
