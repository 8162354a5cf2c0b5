"""How near an answer is to the right ones, from 0 to 1, each by the rule of its benchmark."""

import re
from collections.abc import Sequence

import numpy as np

NUMBER_WORDS = "zero one two three four five six seven eight nine ten"
DIGITS = {word: str(number) for number, word in enumerate(NUMBER_WORDS.split())} | {"none": "0"}
CONTRACTION = re.compile(
    r"(?<=n)'(?=t\b)|'(?=(ve|ll|d|re|m|clock)\b)|(?<=\bit)'|(?<=he)'|(?<=hat)'|(?<=here)'|(?<=who)'"
)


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


def anls(answer: str, right: Sequence[str]) -> float:
    """DocVQA's (arXiv 1907.00490): 1 less the edit distance over the longer length, or 0 from a half on."""
    ours = " ".join(answer.lower().split())
    theirs = [" ".join(one.lower().split()) for one in right]
    distance = min(edit_distance(ours, one) / max(len(ours), len(one), 1) for one in theirs)
    return 1 - distance if distance < 0.5 else 0.0


def vqa_accuracy(answer: str, right: Sequence[str]) -> float:
    """VQA's (arXiv 1505.00468): full marks if three people gave it, averaged over each way to leave one person out."""
    agrees = np.array([vqa_form(one) == vqa_form(answer) for one in right], int)
    return float(np.minimum(1, (agrees.sum() - agrees) / 3).mean())


def vqa_form(text: str) -> list[str]:
    """Lower case and digits, with no articles, no punctuation, and no apostrophe in a contraction."""
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)", "", CONTRACTION.sub("", text.lower()))
    words = re.sub(r"[;/\[\]\"{}()=+\\_\-><@`,?!]", " ", text).split()
    return [DIGITS.get(word, word) for word in words if word not in ("a", "an", "the")]


def relaxed_accuracy(answer: str, right: Sequence[str]) -> float:
    """ChartQA's (arXiv 2203.10244): a number may be 5% off, and other text must match but for its case."""

    def matches(one: str) -> bool:
        ours, theirs = number_in(answer), number_in(one)
        if ours is None or theirs is None:
            return answer.strip().lower() == one.strip().lower()
        return abs(ours - theirs) <= 0.05 * abs(theirs) * (1 + 1e-9)

    return float(any(map(matches, right)))


def number_in(text: str) -> float | None:
    """12% is 0.12, as in the usual scorers."""
    found = re.fullmatch(r"([-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?)(%?)\.?", text.strip())
    if not found or not re.search(r"\d", found[1]):
        return None
    return float(found[1].replace(",", "")) / (100 if found[2] else 1)
