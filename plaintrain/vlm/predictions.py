"""--predict: the model's answers to the held-out questions, as JSON lines, as scores, and as a page to look at."""

from __future__ import annotations

import base64
import dataclasses
import html
import io
import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

import numpy as np

from plaintrain.caching import atomic
from plaintrain.messages import UserError, say, warn
from plaintrain.ranks import Mesh
from plaintrain.vlm.conversations import text_of
from plaintrain.vlm.rewards import exact_reward
from plaintrain.vlm.sample_cache import UNANSWERED, takes_questions
from plaintrain.vlm.samples import Packs, Sample
from plaintrain.vlm.tiling import Media, decode

if TYPE_CHECKING:
    from dist import Run
    from train_vlm import Chat, Loader

MOST_SHOWN = 500  # rows on the page. Each holds its pictures, so that the page can be sent on alone.
THUMBNAIL = 256  # pixels a side
STYLE = """
body { font: 15px sans-serif; margin: 2em } table { border-collapse: collapse; width: 100% }
td, th { border-top: 1px solid #ccc; padding: .6em; text-align: left; vertical-align: top; white-space: pre-wrap }
td { overflow-wrap: anywhere } img { margin: 2px } small { color: #666 }
.wrong { background: #fde8e8 } .right { background: #e8f6e8 }
"""


class Prediction(NamedTuple):
    place: int  # in the data's order
    where: str
    given: dict  # the row, as the data has it
    question: str
    media: list[Media]
    text: str
    answer: str | None
    is_cut: bool

    @property
    def verdict(self) -> str:
        if self.answer is None:
            return "unknown"
        return "right" if exact_reward(self.text, {"answer": self.answer}) else "wrong"


def parts_of(val: Loader) -> tuple[Packs, Packs]:
    """The held-out samples that have an answer to take a loss on, and all of them as questions."""
    samples = Packs.samples_in(val.packs)
    answered = samples
    if takes_questions(val.args):
        answered = samples[[number for number, sample in enumerate(samples) if UNANSWERED not in (sample.row or {})]]
    return Packs.of_one_each(answered), Packs.of_one_each(samples.as_questions())


def edit_distance(a: str, b: str) -> int:
    """Levenshtein's: the fewest characters to insert, delete or replace, a row of its table at a time."""
    codes = np.array([ord(character) for character in b], int)
    places = np.arange(len(b) + 1)
    row = places
    for character in a:
        replaced = row[:-1] + (codes != ord(character))
        row = np.concatenate([row[:1] + 1, np.minimum(row[1:] + 1, replaced)])
        row = np.minimum.accumulate(row - places) + places  # and any run of insertions
    return int(row[-1])


@dataclasses.dataclass
class Report:
    """Every rank adds its answers. Rank 0 writes them as they come, so their number is not bound by memory."""

    chat: Chat
    mesh: Mesh
    file: TextIO | None = None
    counts: Counter = dataclasses.field(default_factory=Counter)
    shown: dict[str, list[Prediction]] = dataclasses.field(default_factory=lambda: defaultdict(list))  # by verdict

    def add(self, questions: Sequence[Sample], answers: Sequence[list[int]]) -> None:
        mine = [self.prediction(*pair) for pair in zip(questions, answers, strict=True) if pair[0].row]
        everyones = self.mesh.gather(mine if self.mesh.team.me == 0 else [])
        if self.file:
            for prediction in sorted(itertools.chain(*everyones), key=lambda prediction: prediction.place):
                self.file.write(as_line(prediction))
                self.count(prediction)

    def prediction(self, question: Sample, tokens: list[int]) -> Prediction:
        assert question.row is not None
        turns = question.row["turns"]
        labelled = "\n".join(f"{role}: {text_of(parts)}" for role, parts in turns)
        return Prediction(
            place=question.row["place"],
            where=question.where,
            given=question.row["given"],
            question=text_of(turns[0][1]) if len(turns) == 1 else labelled,
            media=question.media,
            text=self.chat.tokenizer.decode(tokens).strip(),
            answer=question.row["answer"],
            is_cut=tokens[-1] != self.chat.end,
        )

    def count(self, prediction: Prediction) -> None:
        self.counts.update({prediction.verdict: 1, "all": 1, "cut": int(prediction.is_cut)})
        if prediction.answer is not None:
            self.counts["edits"] += edit_distance(prediction.text, prediction.answer)
            self.counts["characters"] += len(prediction.answer)
        if len(self.shown[prediction.verdict]) < MOST_SHOWN:
            self.shown[prediction.verdict].append(prediction._replace(given={}))

    def scores(self) -> dict[str, float]:
        """Over the rows that have an answer. Only rank 0, which logs them, knows them."""
        counts = self.counts
        return {
            "val_exact_match": counts["right"] / (counts["right"] + counts["wrong"] or math.nan),
            "val_cer": counts["edits"] / (counts["characters"] or math.nan),
        }


@contextmanager
def report(run: Run, chat: Chat, total: int) -> Iterator[Report]:
    """Yield a report on `total` questions. Its files appear when it is whole."""
    found = Report(chat, run.mesh)
    path = run.folder / (f"predictions-{run.step}.jsonl" if run.args.training else "predictions.jsonl")
    with ExitStack() as stack:
        if run.mesh.rank == 0:
            partial = stack.enter_context(atomic(path))
            found.file = stack.enter_context(open(partial, "w", encoding="utf-8", errors="backslashreplace"))
        yield found
    run.mesh.first(lambda: write_page(path.with_suffix(".html"), found))
    counts = found.counts
    cut = f"; {counts['cut']:,} were cut short by --max-new-tokens" if counts["cut"] else ""
    say(f"step {run.step}: {counts['all']:,} answers are in {path}, and beside it in .html{cut}")
    if counts["all"] < total:
        warn(f"{total - counts['all']:,} questions got no answer, as their pictures or videos could not be read")


def as_line(prediction: Prediction) -> str:
    row = json.loads(json.dumps(prediction.given), parse_constant=lambda _: None)  # JSON has no NaN
    ours = {"prediction": prediction.text, "answer": prediction.answer}
    return json.dumps({**ours, "where": prediction.where, **row, **ours}, ensure_ascii=False) + "\n"


# ---- The page ------------------------------------------------------------------------------------


def write_page(path: Path, report: Report) -> None:
    counts = report.counts
    shown = [*report.shown["wrong"], *report.shown["unknown"], *report.shown["right"]][:MOST_SHOWN]
    summary = f"{counts['wrong']:,} wrong, {counts['right']:,} right, {counts['unknown']:,} with no answer to compare."
    if len(shown) < counts["all"]:
        summary += f" The first {len(shown)} are shown."
    lines = [
        f'<!DOCTYPE html><meta charset="utf-8"><title>{path.stem}</title><style>{STYLE}</style>',
        f"<p>{summary}</p>",
        "<table><tr><th>Picture</th><th>Question</th><th>The model's answer</th><th>The right answer</th></tr>",
        *map(table_row, shown),
        "</table>",
    ]
    with atomic(path) as partial:
        partial.write_text("\n".join(lines), encoding="utf-8", errors="replace")


def table_row(prediction: Prediction) -> str:
    pictures = "".join(map(thumbnails, prediction.media))
    cells = [
        f"<td>{pictures}<br><small>{html.escape(prediction.where)}</small></td>",
        f"<td>{html.escape(prediction.question)}</td>",
        f'<td class="{prediction.verdict}">{html.escape(prediction.text)}</td>',
        f"<td>{html.escape(prediction.answer or '')}</td>",
    ]
    return f"<tr>{''.join(cells)}</tr>"


def thumbnails(media: Media) -> str:
    """A picture, or up to three frames from across a video."""
    spacing = math.ceil(len(media.frames) / 3) or 1
    tags = ""
    try:
        for picture in decode(media._replace(files=media.files[::spacing], frames=media.frames[::spacing])):
            picture.thumbnail((THUMBNAIL, THUMBNAIL))
            picture.save(file := io.BytesIO(), "JPEG")
            tags += f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
    except UserError as error:  # its features were in the cache
        return html.escape(str(error))
    return tags
