from __future__ import annotations

WIKITEXT_SPACING = [  # WikiText has spaces around punctuation, which a model of ordinary text does not expect
    (r" @([-,.])@ ", r"\1"), (r" ([:;.!?,])(?= )", r"\1"), (r" 's", "'s"), (r" ° ", "°"), (r" N(?= )", " 1"),
    (r"([(\[{]) +", r"\1"), (r" +([)\]}])", r"\1"), (r'" ([^"\n]*) "', r'"\1"'), (r" ' ([^'\n]*) ' ", r" '\1' "),
    (r"= (?==)", "="), (r" ?\n ?", "\n"),
]  # fmt: skip
