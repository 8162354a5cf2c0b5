"""How start-up and memory grow with the data: one step of a tiny model, on some data and on ten times as much.

    python bench/data.py

Each figure is for a whole command. The cold run fills the cache, and the warm one finds it filled.
Rows are stored both as JSON lines and as parquet, and the two take turns.
"""

import argparse
import base64
import functools
import io
import json
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cogvideox
import harness
import numpy as np
import pyarrow as pa
import vlm
from PIL import Image
from pyarrow import parquet

from plaintrain.decoding import write_video
from plaintrain.reading import Skips
from plaintrain.rows import read_rows


def some_text() -> str:
    """1 MB of the standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(file.read_bytes() for file in files).decode("ascii", "ignore")[:1_000_000]


def write_tokens(path: Path, megabytes: int) -> None:
    np.random.default_rng(0).integers(256, size=megabytes * 500_000, dtype=np.uint16).tofile(path)


def write_text(path: Path, megabytes: int) -> None:
    path.write_text(some_text() * megabytes)


def write_rows(path: Path, rows: list[dict]) -> None:
    """JSON can hold a picture only as a data: address."""
    if path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=1000)
        return
    with open(path, "w") as file:
        for row in rows:
            if "images" in row:
                encoded = base64.b64encode(row["images"][0]["bytes"]).decode()
                row = row | {"images": [f"data:image/jpeg;base64,{encoded}"]}
            print(json.dumps(row), file=file)


def write_documents(path: Path, count: int) -> None:
    """As FineWeb's: about 3 kB each, beside some notes."""
    text = some_text()
    starts = np.random.default_rng(0).integers(len(text), size=count).tolist()
    write_rows(path, [{"text": text[at : at + 3000], "url": f"page/{at}", "score": at / 1e6} for at in starts])


def write_chats(path: Path, count: int) -> None:
    vlm.write_chats(path, count)
    write_rows(path, [json.loads(line) for line in path.read_text().splitlines()])


def write_pictures(path: Path, count: int) -> None:
    """As the Cauldron's: each row holds a JPEG of 30 kB, and no two are the same."""
    noise = np.random.default_rng(0).integers(256, size=(200, 240, 3), dtype=np.uint8)
    Image.fromarray(noise).save(jpeg := io.BytesIO(), "JPEG")
    texts = [{"user": "a " * 10, "assistant": "a " * 14}]
    pictures = [{"bytes": jpeg.getvalue() + b"%d" % number, "path": None} for number in range(count)]
    write_rows(path, [{"images": [picture], "texts": texts} for picture in pictures])


def write_clips(path: Path, count: int) -> None:
    """As RealCam-Vid's rows, with 300 poses each. The videos are tiny, and no two files are the same."""
    write_video(path.with_name("clip.mp4"), np.zeros((9, 16, 16, 3), np.uint8), 16)
    video = path.with_name("clip.mp4").read_bytes()
    poses = np.tile(np.eye(4), (300, 1, 1))
    with open(path, "w") as file:
        for number in range(count):
            padding = (16).to_bytes(4, "big") + b"free" + number.to_bytes(8, "big")  # a box that players skip
            path.with_name(f"{number}.mp4").write_bytes(video + padding)
            poses[:, :3, 3] = np.random.default_rng(number).normal(size=(300, 3))
            camera = {"camera_intrinsics": [0.5, 0.5, 0.5, 0.5], "camera_extrinsics": poses.tolist()}
            print(json.dumps({"video_path": f"{number}.mp4", "caption": f"clip {number}", **camera}), file=file)


class Work(NamedTuple):
    what: str
    endings: str
    write: Callable[[Path, int], None]
    size: int
    trainer: str


WORK = [
    Work("MB of tokens", "bin", write_tokens, 100, "gpt2"),
    Work("MB of text", "txt", write_text, 10, "gpt2"),
    Work("documents", "jsonl parquet", write_documents, 3000, "gpt2"),
    Work("conversations", "jsonl parquet", write_chats, 10_000, "vlm"),
    Work("pictures", "jsonl parquet", write_pictures, 2000, "vlm"),
    Work("clips", "jsonl", write_clips, 1000, "cogvideox"),
]


def start(trainer: str, model: Path, data: Path, cache: str) -> tuple[float, int]:
    """One command's seconds and peak bytes."""
    own: dict[str, list] = {
        "gpt2": ["--model", "tiny", "--tokenizer", "byte", "--max-new-tokens", 0],
        "vlm": ["--model", model, "--image-target-size", 64, "--max-new-tokens", 0],
        "cogvideox": ["--model", model / "video", "--train-resolution", "9x16x16", "--control-width", 16],
    }
    flags = "--steps", 1, "--val-fraction", 0, "--data", data, "--cache-dir", cache
    with tempfile.TemporaryDirectory() as out:
        return harness.run_command(f"train_{trainer}.py", *own[trainer], *flags, "--out-dir", out)


def cold_and_warm(trainer: str, model: Path, data: Path) -> list[tuple[float, int]]:
    with tempfile.TemporaryDirectory() as cache:
        return [start(trainer, model, data, cache) for _ in range(2)]


def count_rows(path: Path) -> int:
    return sum(1 for _ in read_rows(path, Skips()))


def measure(work: Work, amount: int, folder: Path, rounds: int) -> None:
    files = [folder / f"data.{ending}" for ending in work.endings.split()]
    for file in files:
        work.write(file, amount)
    run = functools.partial(cold_and_warm, work.trainer, folder)
    medians = np.median([[run(file) for file in files] for _ in range(rounds)], axis=0)  # (file, cold or warm, 2)
    for file, starts in zip(files, medians, strict=True):
        cold, warm = (f"{seconds:.1f} s and {peak / 1e6:.0f} MB" for seconds, peak in starts)
        print(f"{amount:,} {work.what} as {file.suffix}: cold {cold}, warm {warm}", flush=True)
    if len(files) == 2:
        cold_seconds = medians[:, 0, 0]
        read_seconds = harness.in_turn([functools.partial(count_rows, file) for file in files], rounds=3)
        ratios = f"{cold_seconds[0] / cold_seconds[1]:.2f}x as fast cold, {read_seconds[0] / read_seconds[1]:.1f}x"
        print(f"  parquet beside JSON lines: {ratios} in reading alone", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the work whose name holds this word")
    parser.add_argument("--rounds", type=int, default=1, help="each figure is the median of so many")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        vlm.write_model(Path(name), small=True)
        cogvideox.write_pipeline(Path(name, "video"), {"num_attention_heads": 1, "text_embed_dim": 8})
        for work in WORK:
            for amount in (work.size, 10 * work.size) if options.only in work.what else ():
                measure(work, amount, Path(name), options.rounds)
    print(harness.hardware())


if __name__ == "__main__":
    main()
