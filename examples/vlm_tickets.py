"""Teach SmolVLM2 about drawn tickets, in each of three ways. None needs a GPU.

    python examples/vlm_tickets.py               from answers: a rule it cannot know, which shape opens which gate
    python examples/vlm_tickets.py --stage dpo   the same rule from preferences, the right gate over a wrong one
    python examples/vlm_tickets.py --stage grpo  from rewards alone: to name a ticket's shape, and say nothing else

Each draws tickets, tunes LoRA adapters on some, and scores the others before and after.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import train_vlm

GATES = {"north": "circle", "south": "triangle", "east": "square", "west": "cross"}
QUESTION = "Which gate: north, south, east or west? Answer in one word."
RECIPES = {
    "sft": "--lr 1e-3 --epochs 6 --batch-size 4 --predict --max-new-tokens 20",
    "dpo": "--lr 1e-3 --epochs 2 --batch-size 4 --dpo-beta 0.5 --max-new-tokens 0",
    "grpo": "--lr 5e-4 --epochs 1 --batch-size 2 --group-size 6 --max-new-tokens 4",
}
SCORES = {"sft": "val_exact_match", "dpo": "val_reward_accuracy", "grpo": "val_reward"}


def draw_ticket(path: Path, shape: str, rng: random.Random) -> None:
    """Only the shape tells: colours, size and place are drawn by chance."""
    paper, ink = (ImageColor.getrgb(f"hsl({rng.randrange(360)}, 70%, {light}%)") for light in (90, 40))
    image, r = Image.new("RGB", (512, 512), paper), rng.randint(110, 180)
    x, y = (rng.randint(r + 10, 502 - r) for _ in range(2))
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.ellipse((x - r, y - r, x + r, y + r), ink)
    elif shape == "cross":
        pen.line((x - r, y, x + r, y), ink, r // 2)
        pen.line((x, y - r, x, y + r), ink, r // 2)
    else:
        pen.regular_polygon((x, y, r), 3 if shape == "triangle" else 4, fill=ink)
    image.save(path)


def rows_for(stage: str, gate: str) -> list[dict]:
    """A ticket's data, less its picture."""
    if stage == "grpo":
        return [{"prompt": "What shape is this? Answer in one word.", "answer": GATES[gate]}]
    if stage == "dpo":
        return [{"prompt": QUESTION, "chosen": gate, "rejected": other} for other in GATES if other != gate]
    return [{"conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": gate}]}]


def draw_tickets(folder: Path, name: str, count: int, stage: str) -> None:
    """Write `name`.json and its pictures."""
    rng = random.Random(name)
    rows = []
    for number in range(count):
        path = folder / f"{name}-{number}.png"
        gate = list(GATES)[number % len(GATES)]
        draw_ticket(path, GATES[gate], rng)
        rows += [{"image": path.name} | row for row in rows_for(stage, gate)]
    (folder / f"{name}.json").write_text(json.dumps(rows, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", choices=list(RECIPES), default="sft")
    parser.add_argument("--out-dir", type=Path, default=Path("out", time.strftime("tickets-%Y%m%d-%H%M%S")))
    options = parser.parse_args()
    folder, stage = options.out_dir, options.stage
    folder.mkdir(parents=True, exist_ok=True)
    draw_tickets(folder, "train", 32, stage)
    draw_tickets(folder, "held-out", 20, stage)

    flags = f"--stage {stage} {RECIPES[stage]} --lora-rank 16 --image-target-size 512 --log-every 4".split()
    paths = {"--data": "train.json", "--val-data": "held-out.json", "--cache-dir": "cache", "--out-dir": "run"}
    train_vlm.main([*flags, *(word for flag, name in paths.items() for word in (flag, str(folder / name)))])
    name = SCORES[stage]
    rows = [row for row in map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()) if name in row]
    print(f"{name}: {rows[0][name]:.2f} before, {rows[-1][name]:.2f} after")


if __name__ == "__main__":
    main()
