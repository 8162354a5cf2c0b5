"""Files of tokens as other trainers write them: bare .bin, .npy, llm.c, Megatron, pickles and TFRecords."""

import functools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plaintrain.caching import cached, digest, entry, stamp
from plaintrain.caching.code import code_of
from plaintrain.cli import Args
from plaintrain.gpt2 import corpus
from plaintrain.gpt2.corpus import masked_crc, sibling
from plaintrain.gpt2.token_streams import mapped
from plaintrain.messages import UserError, progress
from plaintrain.pickles import unpickle
from plaintrain.reading import naming_faults, warn_of

LLMC_WIDTHS = {(20240520, 1): 2, (20240801, 7): 4}  # bytes a token, by magic number and version
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
MEGATRON_HEADER = 34  # bytes


def open_token_file(path: Path, args: Args) -> np.ndarray:
    kind = corpus.format_of(path, args.dataset)
    if kind == "bin":
        return map_tokens(path, args.token_dtype)
    if kind == "npy":
        return map_npy(path)
    if kind == "mmap":
        return map_megatron(path)
    read = read_tfrecord if kind == "tfrecord" else read_pickle
    converted = entry(args.cache_dir, "tokens", path.resolve(), code_of(read))

    def build(partial: Path) -> dict:
        with open(partial, "wb") as out:
            out.writelines(np.asarray(piece, "<u4").tobytes() for piece in read(path))
        return {}

    with cached(converted, digest(stamp(path)), build) as notes:
        return mapped(converted, "<u4", notes["bytes"])


def checked_ids(ids: Any, where: str) -> np.ndarray:
    is_flat = isinstance(ids, list | tuple) and all(map(np.isscalar, ids))
    found = np.asarray(ids if is_flat or isinstance(ids, np.ndarray) else None)
    if found.ndim == 1 and not found.size:
        return found
    if found.ndim != 1 or found.dtype.kind not in "iu" or found.min() < 0 or found.max() >> 31:
        raise UserError(f"{where} is not a list of token ids")
    return found


# ---- Mapped as they are --------------------------------------------------------------------------


def map_tokens(path: Path, dtype: str | None = None) -> np.ndarray:
    """An llm.c shard if it opens with that magic number; else bare tokens, as nanoGPT writes them."""
    size = path.stat().st_size
    header = np.fromfile(path, "<i4", count=3).tolist()
    if len(header) == 3 and header[0] in (magic for magic, _ in LLMC_WIDTHS):
        magic, version, count = header
        width = LLMC_WIDTHS.get((magic, version))
        if not width:
            raise UserError(f"{path} is an llm.c shard of unknown version {version}")
        if count <= 0 or size != 1024 + width * count:
            raise UserError(f"{path}: its header promises {count} tokens, but it ends at byte {size}")
        return np.memmap(path, f"<u{width}", "r", offset=1024)
    stored = np.dtype(dtype or bare_dtype(path)).newbyteorder("<")
    if size == 0 or size % stored.itemsize:
        problem = f"{path} ends at byte {size}, so it is not a file of {stored.name} tokens"
        raise UserError(f"{problem}, or it was cut short; see --token-dtype")
    return np.memmap(path, stored, "r")


def bare_dtype(path: Path) -> str:
    """uint16, unless its start shows wider tokens. Read as uint16, their upper parts are 0, or nearly."""
    words = np.fromfile(path, "<u2", count=1 << 15)
    if len(words) < 16:
        return "uint16"
    lower = words[0::2]
    upper = words[1::2]
    is_large_vocabulary = upper.max() < 16 and lower.max() >= 1 << 12  # of up to a million
    if not lower.any() or (upper.any() and not is_large_vocabulary):
        return "uint16"
    dtype = "uint32" if lower[1::2].any() else "int64"
    advice = f"Give --token-dtype {dtype} if that is right, or else its own type"
    warn_of("dtype", f"{path} looks like {dtype} tokens and not the usual uint16, and is read as such. {advice}")
    return dtype


def map_npy(path: Path) -> np.ndarray:
    """A table's rows are read end to end."""
    with naming_faults(path):
        array = np.lib.format.open_memmap(path, "r")
    if array.dtype.kind not in "iu" or not array.size:
        raise UserError(f"{path} holds {array.size} values of {array.dtype}, and not token ids")
    if not array.flags.c_contiguous:
        raise UserError(f"{path} is stored by columns; save np.ascontiguousarray(tokens)")
    dtype = array.dtype.str.replace("u8", "i8")  # beside signed tokens, numpy would make uint64 into floats
    return np.memmap(path, dtype, "r", array.offset, (array.size,))


def map_megatron(path: Path) -> np.ndarray:
    """The .bin holds bare tokens. The .idx gives their type, and each sequence's length and place."""
    index = sibling(path, ".idx")
    data = sibling(path, ".bin")
    if not (index.is_file() and data.is_file()):
        raise UserError(f"{path}: Megatron's format needs both {index.name} and {data.name}")
    dtype, sequences = read_megatron_header(index)
    end = megatron_end(index, sequences, dtype.itemsize)
    if end != data.stat().st_size or not end:
        raise UserError(f"{data} ends at byte {data.stat().st_size}, but {index.name} promises {end}")
    return np.memmap(data, dtype, "r")


def read_megatron_header(index: Path) -> tuple[np.dtype, int]:
    header = np.fromfile(index, np.uint8, count=MEGATRON_HEADER).tobytes()
    if len(header) < MEGATRON_HEADER or header[:17] != b"MMIDIDX\0\0" + struct.pack("<Q", 1):
        raise UserError(f"{index}, byte 0: this is not the header of a Megatron mmap index of version 1")
    code, sequences, documents = struct.unpack("<BQQ", header[17:])
    if code not in MEGATRON_DTYPES:
        raise UserError(f"{index}, byte 17: type code {code} is not one for whole numbers")
    size = index.stat().st_size
    needed = MEGATRON_HEADER + 12 * sequences + 8 * documents
    if size not in (needed, needed + sequences) or not sequences:  # each may have a byte for its mode
        raise UserError(f"{index} ends at byte {size}, but its {sequences} sequences need {needed}")
    return np.dtype(MEGATRON_DTYPES[code]), sequences


def megatron_end(index: Path, sequences: int, width: int) -> int:
    """The byte at which the last sequence ends, if each starts where the one before it does."""
    places_at = MEGATRON_HEADER + 4 * sequences
    lengths = np.memmap(index, "<i4", "r", MEGATRON_HEADER, (sequences,))
    places = np.memmap(index, "<i8", "r", places_at, (sequences,))
    end = 0
    for start in range(0, sequences, 1 << 20):  # a million at a time, as there may be billions
        some = slice(start, start + (1 << 20))
        sizes = lengths[some].astype(np.int64) * width
        wrong = (places[some] != end + sizes.cumsum() - sizes) | (sizes < 0)
        if wrong.any():
            at = places_at + 8 * (start + wrong.argmax())
            raise UserError(f"{index}, byte {at}: a sequence does not start where the one before it ends")
        end += int(sizes.sum())
    return end


# ---- Read a record at a time ---------------------------------------------------------------------


def read_pickle(path: Path) -> Iterator[np.ndarray]:
    """A list of articles, each a list of ids that already ends in an end-of-text."""
    articles = unpickle(path.read_bytes(), path)
    if not (isinstance(articles, list | tuple) or np.ndim(articles)):
        raise UserError(f"{path} should hold a list of articles, each a list of token ids")
    for number, article in enumerate(articles, 1):
        yield checked_ids(article, f"{path}, article {number}")


def read_tfrecord(path: Path) -> Iterator[np.ndarray]:
    """Each record is a length, its checksum, a tf.train.Example, and that one's checksum."""
    size = path.stat().st_size
    with open(path, "rb") as file, progress(None, path.name, total=size, unit="B", unit_scale=True) as bar:
        while header := file.read(12):
            where = f"{path}, byte {file.tell() - len(header)}"
            length = int.from_bytes(header[:8], "little")
            if header[8:] != masked_crc(header[:8]) or length + 4 > size - file.tell():
                raise UserError(f"{where}: the record's length is damaged, or the file was cut short")
            example = file.read(length)
            if masked_crc(example) != file.read(4):
                raise UserError(f"{where}: the record does not match its checksum")
            try:
                ids = example_ids(example)
            except (ValueError, LookupError) as error:
                raise UserError(f'{where}: the record has no readable "input_ids" list of integers') from error
            yield checked_ids(ids, where)
            bar.update(length + 16)


def example_ids(example: bytes) -> list[int]:
    from google.protobuf.message import DecodeError

    try:
        entries = example_class().FromString(example).features.feature
    except DecodeError as error:
        raise ValueError(str(error)) from error
    feature = {entry.key: entry.value for entry in entries}[b"input_ids"]
    if not feature.HasField("int64_list"):
        raise ValueError("input_ids holds no integers")
    return list(feature.int64_list.value)


@functools.cache
def example_class() -> Any:
    """As much of tf.train.Example as leads to lists of integers. protobuf passes over the rest."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    schema = """
        name: "example.proto"
        message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
        message_type { name: "Features"
            field { name: "feature" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
        message_type { name: "Entry"
            field { name: "key" number: 1 type: TYPE_BYTES }
            field { name: "value" number: 2 type_name: "Feature" } }
        message_type { name: "Feature" field { name: "int64_list" number: 3 type_name: "Int64List" } }
        message_type { name: "Int64List"
            field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
    """
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(schema, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
