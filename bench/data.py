"""How start-up and memory grow with the data: one step of a tiny model, on some data and on ten times as much.

    python bench/data.py

Each figure is for a whole command. The cold run fills the cache, and the warm one finds it filled.
"""

import sysconfig
import tempfile
from pathlib import Path

import harness
import numpy as np
import vlm


def write_tokens(path: Path, megabytes: int) -> None:
    np.random.default_rng(0).integers(256, size=megabytes * 500_000, dtype=np.uint16).tofile(path)


def write_text(path: Path, megabytes: int) -> None:
    source = b"".join(file.read_bytes() for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    path.write_bytes(source.decode(errors="ignore").encode("ascii", "ignore")[:1_000_000] * megabytes)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        vlm.write_model(folder := Path(name), small=True)
        gpt2 = "train_gpt2.py", "--model", "tiny", "--tokenizer", "byte"
        for what, file, write, size, command in [
            ("MB of tokens", "a.bin", write_tokens, 100, gpt2),
            ("MB of text", "a.txt", write_text, 10, gpt2),
            ("conversations", "a.jsonl", vlm.write_chats, 10_000, ("train_vlm.py", "--model", folder)),
        ]:
            for amount in size, 10 * size:
                write(folder / file, amount)
                flags = "--steps", 1, "--val-fraction", 0, "--max-new-tokens", 0, "--data", folder / file
                outputs = [tempfile.mkdtemp(dir=folder) for _ in range(2)]
                cold, warm = (
                    harness.run_command(*command, *flags, "--cache-dir", folder, "--out-dir", out) for out in outputs
                )
                figures = [f"{seconds:.1f} s and {peak / 1e6:.0f} MB" for seconds, peak in (cold, warm)]
                print(f"{amount:,} {what}: cold {figures[0]}, warm {figures[1]}", flush=True)
    print(harness.hardware())


if __name__ == "__main__":
    main()
