"""The names and flags that the docs promise: today's, and those of the last release."""

import inspect
import json
import pkgutil
import re

import pytest

from plaintrain import cli

from helpers import ROOT, TRAINERS, parser_of, python, release, slow

LAST_RELEASE = "0f59051"
RENAMED_ARGUMENTS = {"train_vlm.Loader": {"rows": "packs", "sight": "images"}}  # as the changelog says
SPACING = ["--eval-every", "--validation-steps", "--save-every", "--save-per-steps", "--checkpointing-steps"]
SIGNATURES = """
import inspect, json, pkgutil, sys
from unittest import mock
from plaintrain import cli

def arguments(name):
    try:
        return [[x.name, x.kind, x.default is x.empty] for x in inspect.signature(pkgutil.resolve_name(name)).parameters.values()]
    except (TypeError, ValueError):
        return None

def flags(trainer):
    with mock.patch.object(cli.Parser, "parse", autospec=True, side_effect=StopIteration) as parse:
        try:
            __import__(trainer).parse_args([])
        except StopIteration:
            parser = parse.call_args.args[0]
    actions = {word: parser._option_string_actions[name] for word, name in parser.aliases.items()}
    return {word: [x.dest, str(x.default), list(map(str, x.choices or []))] for word, x in actions.items()}

print(json.dumps([list(map(arguments, sys.argv[1:])), [flags(f"train_{x}") for x in ("gpt2", "vlm", "cogvideox")]]))
"""  # noqa: E501


def test_names_on_the_page_exist_with_those_signatures():
    listed = re.findall(r"(?m)^- `([\w.]+)(\(.*?\))?`:", (ROOT / "docs/names.md").read_text(encoding="utf-8"))
    assert len(listed) > 40
    for name, written in listed:
        found = pkgutil.resolve_name(name)
        if written:
            parameters = inspect.signature(found).parameters.values()
            bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
            assert written == str(inspect.Signature(bare)), name


@slow
def test_names_and_flags_of_the_last_release_work_as_they_did_or_where_the_changelog_says(tmp_path):
    old = release(LAST_RELEASE, tmp_path)
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    moved = dict(re.findall(r"(?m)^\| `(plaintrain\.\w+)` \| `(plaintrain\.[\w.]+)`", changelog))
    rows = re.findall(r"(?m)^\| `([\w/]+)\.py` \|[^|]*\|(.*)\|$", (old / "docs/names.md").read_text(encoding="utf-8"))
    names = [(file.replace("/", "."), name) for file, listed in rows for name in re.findall(r"`([\w.]+)`", listed)]
    assert len(names) > 150

    def describe(checkout, places):
        return json.loads(python(["-c", SIGNATURES], [f"{places.get(x, x)}:{name}" for x, name in names], cwd=checkout))

    (old_signatures, old_flags), (signatures, flags) = describe(old, {}), describe(ROOT, moved)
    for (module, name), before, now in zip(names, old_signatures, signatures, strict=True):
        before = before and [argument for argument in before if argument[0] != "was_misread"]  # see the changelog
        renamed = RENAMED_ARGUMENTS.get(f"{module}.{name}", {})
        for was, (argument, kind, is_needed) in zip(before or [], (now or [])[: len(before or [])], strict=True):
            assert (renamed.get(was[0], was[0]), was[1]) == (argument, kind) and was[2] >= is_needed, (module, name)
        assert not any(is_needed for *_, is_needed in (now or [])[len(before or []) :]), (module, name)
    for before, now in zip(old_flags, flags, strict=True):
        changed = {word for word in before if before[word] != now.get(word)}
        assert changed <= {"--skip-limit", "--fps", *SPACING}  # see the changelog


def test_names_a_parser_takes_every_spelling_and_says_what_was_typed():
    parser = cli.Parser(None)
    parser.section("mine")("--peak-rate", "--rate", type=float)
    args = parser.parse(["--rate=3", "--peak_rate", "2"])
    assert (args.peak_rate, args.given) == (2, ["peak_rate"])
    assert parser.aliases == {"--peak-rate": "--peak-rate", "--rate": "--peak-rate"}


@pytest.mark.parametrize("trainer", TRAINERS.values())
def test_names_each_trainers_help_lists_its_flags(trainer):
    assert "--resume-from" in parser_of(trainer).format_help()
