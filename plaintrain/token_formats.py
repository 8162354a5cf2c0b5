from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plaintrain.messages import UserError, progress
from plaintrain.pickles import unpickle


def sibling(path: Path, ending: str) -> Path:
    """The other file of a Megatron pair, in the same letter case."""
    return path.with_suffix(ending.upper() if path.suffix.isupper() else ending)


def map_tokens(path: Path) -> np.ndarray:
    """An llm.c shard if the file opens with its magic number; otherwise bare uint16, as nanoGPT writes them."""
    size, header = path.stat().st_size, np.fromfile(path, "<i4", count=3).tolist()
    if len(header) == 3 and header[0] in (20240520, 20240801):
        width = {(20240520, 1): 2, (20240801, 7): 4}.get((header[0], header[1]))
        if not width:
            raise UserError(f"{path} is an llm.c shard of unknown version {header[1]}")
        if header[2] <= 0 or size != 1024 + width * header[2]:
            raise UserError(f"{path}: its header promises {header[2]} tokens, but it ends at byte {size}")
        return np.memmap(path, f"<u{width}", "r", offset=1024)
    if size == 0 or size % 2:
        raise UserError(f"{path} ends at byte {size}, so it is not a file of uint16 tokens, or it was cut short")
    return np.memmap(path, "<u2", "r")


def map_megatron(path: Path) -> np.ndarray:
    """The .bin holds bare tokens. The .idx gives their type, and each sequence's length and place."""
    index, data = sibling(path, ".idx"), sibling(path, ".bin")
    if not (index.is_file() and data.is_file()):
        raise UserError(f"{path}: Megatron's format needs both {index.name} and {data.name}")
    header, size = np.fromfile(index, np.uint8, count=34).tobytes(), index.stat().st_size
    if len(header) < 34 or header[:17] != b"MMIDIDX\0\0" + struct.pack("<Q", 1):
        raise UserError(f"{index}, byte 0: this is not the header of a Megatron mmap index of version 1")
    code, sequences, documents = struct.unpack("<BQQ", header[17:])
    if not (dtype := {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.get(code)):
        raise UserError(f"{index}, byte 17: type code {code} is not one for whole numbers")
    if size - (needed := 34 + 12 * sequences + 8 * documents) not in (0, sequences) or not sequences:  # maybe modes
        raise UserError(f"{index} ends at byte {size}, but its {sequences} sequences need {needed}")
    lengths, end = np.memmap(index, "<i4", "r", 34, (sequences,)), 0
    places = np.memmap(index, "<i8", "r", 34 + 4 * sequences, (sequences,))
    for start in range(0, sequences, 1 << 20):  # a million at a time, as there may be billions
        sizes = lengths[start : start + (1 << 20)].astype(np.int64) * np.dtype(dtype).itemsize
        wrong = (places[start : start + len(sizes)] != end + sizes.cumsum() - sizes) | (sizes < 0)
        if wrong.any():
            at = 34 + 4 * sequences + 8 * (start + wrong.argmax())
            raise UserError(f"{index}, byte {at}: a sequence does not start where the one before it ends")
        end += int(sizes.sum())
    if end != data.stat().st_size or not end:
        raise UserError(f"{data} ends at byte {data.stat().st_size}, but {index.name} promises {end}")
    return np.memmap(data, dtype, "r")


def checked_ids(ids: Any, where: str) -> np.ndarray:
    is_flat = isinstance(ids, np.ndarray) or (isinstance(ids, list | tuple) and all(map(np.isscalar, ids)))
    found = np.asarray(ids if is_flat else None)
    if found.ndim != 1 or (found.size and (found.dtype.kind not in "iu" or found.min() < 0 or found.max() >> 31)):
        raise UserError(f"{where} is not a list of token ids")
    return found


def read_pickle(path: Path) -> Iterator[np.ndarray]:
    """A list of articles, each a list of ids that already ends in an end-of-text."""
    articles = unpickle(path.read_bytes(), path)
    if not (isinstance(articles, list | tuple) or np.ndim(articles)):
        raise UserError(f"{path} should hold a list of articles, each a list of token ids")
    for number, article in enumerate(articles, 1):
        yield checked_ids(article, f"{path}, article {number}")


CRC32C = [functools.reduce(lambda x, _: x >> 1 ^ 0x82F63B78 * (x & 1), range(8), byte) for byte in range(256)]


def masked_crc(data: bytes) -> bytes:
    """TFRecord's checksum: CRC-32C (not zlib's), turned by 15 bits, plus a constant."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC32C[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def read_tfrecord(path: Path) -> Iterator[np.ndarray]:
    """Each record is a length, its checksum, a tf.train.Example, and that one's checksum."""
    size = path.stat().st_size
    with open(path, "rb") as file, progress(None, path.name, total=size, unit="B", unit_scale=True) as bar:
        while header := file.read(12):
            where, length = f"{path}, byte {file.tell() - len(header)}", int.from_bytes(header[:8], "little")
            if header[8:] != masked_crc(header[:8]) or length + 4 > size - file.tell():
                raise UserError(f"{where}: the record's length is damaged, or the file was cut short")
            if masked_crc(example := file.read(length)) != file.read(4):
                raise UserError(f"{where}: the record does not match its checksum")
            try:
                ids = example_ids(example)
            except (ValueError, LookupError, TypeError) as error:
                raise UserError(f'{where}: the record has no readable "input_ids" list of integers') from error
            yield checked_ids(ids, where)
            bar.update(length + 16)


def example_ids(example: bytes) -> list[int]:
    """Example.features (1) maps (1) names (1) to features (2); an int64_list (3) has values (1), packed or not."""
    features = {entry[1][0]: entry[2][0] for entry in map(proto_fields, proto_fields(proto_fields(example)[1][0])[1])}
    ids = []
    for value in proto_fields(proto_fields(features[b"input_ids"])[3][0]).get(1, []):
        stream = iter(b"" if isinstance(value, int) else value)
        ids += [value] if isinstance(value, int) else [varint(first, stream) for first in stream]
    return ids


def proto_fields(message: bytes) -> dict[int, list]:
    """A protobuf message's values by field number: integers, or bytes for all else."""
    fields, stream = dict[int, list](), iter(message)
    for first in stream:
        number, kind = divmod(varint(first, stream), 8)
        if kind == 0:
            value: Any = varint(next(stream, 128), stream)
        else:
            size = varint(next(stream, 128), stream) if kind == 2 else {1: 8, 5: 4}[kind]
            if len(value := bytes(itertools.islice(stream, min(size, len(message))))) < size:
                raise ValueError("the message ends within a field")
        fields.setdefault(number, []).append(value)
    return fields


def varint(byte: int, rest: Iterator[int]) -> int:
    """Seven bits a byte, lowest first. The top bit says that more follow."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (byte & 127) << shift
        if byte < 128:
            return value
        byte = next(rest, 128)
    raise ValueError("a number does not end")
