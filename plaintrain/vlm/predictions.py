"""--predict: the model's answers to the held-out questions, as JSON lines, as scores, and as a page to look at."""

from __future__ import annotations

import dataclasses
import html
import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

import numpy as np

from plaintrain.caching import atomic
from plaintrain.messages import UserError, say, warn
from plaintrain.ranks import Mesh
from plaintrain.runs import pages
from plaintrain.vlm import scores
from plaintrain.vlm.conversations import text_of
from plaintrain.vlm.rewards import exact_reward
from plaintrain.vlm.sample_cache import UNANSWERED, takes_questions
from plaintrain.vlm.samples import Packs, Sample
from plaintrain.vlm.tiling import Media, decode

if TYPE_CHECKING:
    from dist import Run
    from train_vlm import Chat, Loader

MOST_SHOWN = 500  # rows on the page. Each holds its pictures, so that the page can be sent on alone.
MOST_GROUPS = 50  # of GRPO's answers, or DPO's pairs


class Prediction(NamedTuple):
    place: int  # in the data's order
    where: str
    given: dict  # the row, as the data has it
    question: str
    media: list[Media]
    text: str
    answer: str | None
    is_cut: bool
    answers: list[str]  # all the right ones

    @property
    def verdict(self) -> str:
        if self.answer is None:
            return "unknown"
        return "right" if exact_reward(self.text, {"answer": self.answer, "answers": self.answers}) else "wrong"


def parts_of(val: Loader) -> tuple[Packs, Packs]:
    """The held-out samples that have an answer to take a loss on, and all of them as questions."""
    samples = Packs.samples_in(val.packs)
    answered = samples
    if takes_questions(val.args):
        answered = samples[[number for number, sample in enumerate(samples) if UNANSWERED not in (sample.row or {})]]
    return Packs.of_one_each(answered), Packs.of_one_each(samples.as_questions())


@dataclasses.dataclass
class Report:
    """Every rank adds its answers. Rank 0 writes them as they come, so their number is not bound by memory."""

    chat: Chat
    mesh: Mesh
    file: TextIO | None = None
    counts: Any = dataclasses.field(default_factory=Counter)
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
            answers=question.row.get("answers") or [question.row["answer"]],
        )

    def count(self, prediction: Prediction) -> None:
        self.counts.update({prediction.verdict: 1, "all": 1, "cut": int(prediction.is_cut)})
        if prediction.answer is not None:
            text = prediction.text
            right = [*prediction.answers, prediction.answer]
            edits, nearest = min((scores.edit_distance(text, one), one) for one in right)
            self.counts.update(edits=edits, characters=len(nearest), anls=scores.anls(text, right))
            self.counts.update(relaxed=scores.relaxed_accuracy(text, right))
            if len(prediction.answers) == 10:
                self.counts.update(of_ten=1, vqa=scores.vqa_accuracy(text, prediction.answers))
        if len(self.shown[prediction.verdict]) < MOST_SHOWN:
            self.shown[prediction.verdict].append(prediction._replace(given={}))

    def scores(self) -> dict[str, float]:
        """Over the rows that have an answer. Only rank 0, which logs them, knows them."""
        counts = self.counts
        answered = counts["right"] + counts["wrong"] or math.nan
        return {
            "val_exact_match": counts["right"] / answered,
            "val_cer": counts["edits"] / (counts["characters"] or math.nan),
            "val_anls": counts["anls"] / answered,
            "val_relaxed_accuracy": counts["relaxed"] / answered,
        } | ({"val_vqa_accuracy": counts["vqa"] / counts["of_ten"]} if counts["of_ten"] else {})


def path_of(run: Run) -> Path:
    return run.folder / (f"predictions-{run.step}.jsonl" if run.args.training else "predictions.jsonl")


@contextmanager
def report(run: Run, chat: Chat, total: int) -> Iterator[Report]:
    """Yield a report on `total` questions. Its files appear when it is whole."""
    found = Report(chat, run.mesh)
    path = path_of(run)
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
        f"<p>{summary}</p>",
        "<table><tr><th>Picture</th><th>Question</th><th>The model's answer</th><th>The right answer</th></tr>",
        *map(table_row, shown),
        "</table>",
    ]
    pages.write(path, lines)


def show_groups(answers: Sequence[Sample], size: int, chat: Chat, run: Run, means: dict | None = None) -> None:
    """Add to the page each prompt's `size` answers, which are samples with a `score`. Every rank must call."""
    groups = [answers[start : start + size] for start in range(0, min(len(answers), MOST_GROUPS * size), size)]
    mine = [(group[0].number or 0, group_row(group, chat)) for group in groups if run.mesh.team.me == 0]
    rows = [row for _, row in sorted(itertools.chain(*run.mesh.gather(mine)))][:MOST_GROUPS]
    title = "<h2>The pairs, chosen first, and DPO's reward for each</h2>"
    if means:
        facts = f"The mean reward is {means['reward']:.3g}, and the mean length {means['answer_length']:.1f} tokens."
        title = f"<h2>The drawn answers</h2><p>{facts} {means['tied_groups']:.0%} of groups have equal rewards.</p>"
    lines = [title, "<table><tr><th>Picture</th><th>Prompt</th><th>Answers</th></tr>", *rows, "</table>"]
    run.mesh.first(lambda: pages.write(path_of(run).with_suffix(".html"), lines, goes_on=run.args.predict))


def group_row(group: Sequence[Sample], chat: Chat) -> str:
    mean = np.mean([answer.score for answer in group])
    prompt = chat.tokenizer.decode(group[0].tokens[: group[0].last_answer].tolist())
    right = f"\n\nThe right answer: {group[0].row['answer']}" if group[0].row else ""
    answers = ""
    for answer in group:
        said = [token for token in answer.tokens[answer.trained > 0].tolist() if token != chat.end]
        parts = "".join(f", {name} {part:g}" for name, part in getattr(answer.score, "parts", {}).items())
        facts = f"reward {answer.score:.3g}{parts}; {np.count_nonzero(answer.trained)} tokens"
        verdict = "right" if answer.score > mean + 1e-9 else "wrong" if answer.score < mean - 1e-9 else "tied"
        text = chat.tokenizer.decode(said, skip_special_tokens=False).strip()
        answers += f'<p class="{verdict}">{html.escape(text)}<br><small>{html.escape(facts)}</small></p>'
    pictures = "".join(map(thumbnails, group[0].media))
    origin = f"{pictures}<br><small>{html.escape(group[0].where)}</small>"
    return f"<tr><td>{origin}</td><td>{html.escape(prompt + right)}</td><td>{answers}</td></tr>"


def table_row(prediction: Prediction) -> str:
    pictures = "".join(map(thumbnails, prediction.media))
    cells = [
        f"<td>{pictures}<br><small>{html.escape(prediction.where)}</small></td>",
        f"<td>{html.escape(prediction.question)}</td>",
        f'<td class="{prediction.verdict}">{html.escape(prediction.text)}</td>',
        f"<td>{html.escape(' | '.join(dict.fromkeys(filter(None, prediction.answers))))}</td>",
    ]
    return f"<tr>{''.join(cells)}</tr>"


def thumbnails(media: Media) -> str:
    """A picture, or up to three frames from across a video."""
    spacing = math.ceil(len(media.frames) / 3) or 1
    tags = ""
    try:
        for picture in decode(media._replace(files=media.files[::spacing], frames=media.frames[::spacing])):
            tags += pages.thumbnail(picture)
    except UserError as error:  # its features were in the cache
        return html.escape(str(error))
    return tags
