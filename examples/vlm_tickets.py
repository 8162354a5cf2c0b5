"""Teach SmolVLM2 a rule it cannot know: the shape on a ticket says which gate it opens.

    python examples/vlm_tickets.py

Draws tickets, asks the released model about held-out ones, tunes LoRA adapters on the rest, and asks again.
"""

import argparse
import json
import random
import re
import sys
import time
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import dist
import train_vlm

GATES = {"north": "circle", "south": "triangle", "east": "square", "west": "cross"}
QUESTION = "Which gate: north, south, east or west? Answer in one word."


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


def draw_tickets(folder: Path, name: str, count: int) -> dict[Path, str]:
    """Write `name`.json and its pictures. Returns each picture's gate."""
    rng, gates, rows = random.Random(name), {}, []
    for number in range(count):
        path, gate = folder / f"{name}-{number}.png", list(GATES)[number % len(GATES)]
        draw_ticket(path, GATES[gate], rng)
        turns = [{"from": "human", "value": f"<image>{QUESTION}"}, {"from": "gpt", "value": gate}]
        rows.append({"image": path.name, "conversations": turns})
        gates[path] = gate
    (folder / f"{name}.json").write_text(json.dumps(rows, indent=1))
    return gates


def ask(flags: list[str], pictures: list[Path]) -> list[str]:
    """What `train_vlm.py --prompt` does, for many pictures with one loading of the model."""
    args = train_vlm.parse_args([*flags, "--max-new-tokens", "20", "--data", "unread"])
    args.training, mesh, source = False, dist.setup(args), dist.open_model(args.model)
    train_vlm.choose_defaults(args, source)
    model = train_vlm.build_model(source.config, source.weights, source.adapter, args, mesh)
    chat, sight = train_vlm.Chat(source, args), train_vlm.Sight(model, args, mesh)
    questions = [chat.question(QUESTION, [picture]) for picture in pictures]
    return [train_vlm.generate(model, q, chat, sight, args, mesh) for q in dist.progress(questions, "asking")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out-dir", type=Path, default=Path("out", time.strftime("tickets-%Y%m%d-%H%M%S")))
    folder = parser.parse_args().out_dir
    folder.mkdir(parents=True, exist_ok=True)
    draw_tickets(folder, "train", 32)
    gates = draw_tickets(folder, "held-out", 20)

    shared = ["--image-target-size", "512", "--cache-dir", str(folder / "cache")]  # one tile a picture
    before = ask(shared, list(gates))
    flags = "--lora-rank 16 --lr 1e-3 --epochs 6 --batch-size 4 --val-fraction 0 --log-every 4"
    train_vlm.main([*shared, *flags.split(), "--data", str(folder / "train.json"), "--out-dir", str(folder / "run")])
    after = ask([*shared, "--model", str(folder / "run")], list(gates))

    print(f"\n{'ticket':<17}{'shape':<10}{'gate':<7}{'before':<24}after")
    for (path, gate), old, new in zip(gates.items(), before, after, strict=True):
        print(f"{path.name:<17}{GATES[gate]:<10}{gate:<7}{old!r:<24}{new!r}")
    for when, answers in ("before", before), ("after", after):
        named = [re.findall("|".join(GATES), answer.lower())[:1] for answer in answers]
        right = sum(name == [gate] for name, gate in zip(named, gates.values(), strict=True))
        print(f"held-out accuracy {when}: {right} of {len(gates)}")


if __name__ == "__main__":
    main()
