"""The shape of plaintrain/: which way its imports run, and which way flags and settings do."""

import ast
import graphlib
import re

import pytest

import train_gpt2
from plaintrain.context import Context, context

from helpers import ROOT, metric, python, slow, words

ROOMS = [  # an entry imports from its own room and those above it
    "context messages cli reading pickles caching layers tensor_files backends namesake",
    "ranks order compiling stopping pipelines",
    "rows decoding",
    "sources parameters lora quantized generation",
    "shared_flags checkpoints runs torch_optimizers debugging planner forks compare",
    "gpt2 vlm cogvideox",  # the wings, of which none imports another
]
LEVELS = {entry: level for level, room in enumerate(ROOMS) for entry in room.split()}
TOP_LEVEL = {"dist", "kernels", "train_gpt2", "train_vlm", "train_cogvideox"}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in [*ROOT.glob("plaintrain/**/*.py"), *(ROOT / f"{name}.py" for name in TOP_LEVEL)]
}


def tree_of(module):
    return ast.parse(FILES[module].read_text(encoding="utf-8"))


def imports_in(nodes):
    """The modules of ours that they import, within functions too."""
    found = set()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            whole = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            found |= {name if name in FILES else node.module for name in whole}
    return found & FILES.keys()


def test_rooms_imports_run_one_way():
    assert {path.stem for path in (ROOT / "plaintrain").iterdir()} - {"__pycache__"} == set(LEVELS)
    by_module = {}
    by_entry = {entry: set() for entry in LEVELS}
    for module in FILES.keys() - TOP_LEVEL:
        body = tree_of(module).body
        at_run_time = [x for x in body if not (isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING")]
        assert not imports_in(at_run_time) & TOP_LEVEL, module
        by_module[module] = imports_in(body) - TOP_LEVEL
        entry = module.split(".")[1]
        for other in {name.split(".")[1] for name in by_module[module]} - {entry}:
            assert LEVELS[other] <= min(LEVELS[entry], len(ROOMS) - 2), f"{module} imports {other}"
            by_entry[entry].add(other)
    for graph in by_module, by_entry:
        graphlib.TopologicalSorter(graph).prepare()  # which names any circle
    for module in TOP_LEVEL:
        imported = imports_in(tree_of(module).body)
        wings = {name.split(".")[1] for name in imported - TOP_LEVEL} & set(ROOMS[-1].split())
        assert {f"train_{wing}" for wing in wings} <= {module} and imported & TOP_LEVEL <= {"dist", "kernels"}


def test_rooms_the_map_in_the_docs_names_every_entry():
    named = re.findall(r"`(?:plaintrain/)?(\w+)(?:\.py|/)?`", (ROOT / "docs/rooms.md").read_text(encoding="utf-8"))
    assert set(LEVELS) <= set(named)


@pytest.mark.parametrize("module", sorted(name for name in FILES if not name.endswith((".cli", "flags"))))
def test_rooms_only_the_flags_modules_write_to_args(module):
    stores = [x for x in ast.walk(tree_of(module)) if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store)]
    assert not [ast.unparse(x) for x in stores if ast.unparse(x.value).endswith("args")]
    assert not re.search(r"setattr\(args|vars\(args\)\.update|fill_defaults|unittest", FILES[module].read_text("utf-8"))


def test_rooms_one_call_of_main_never_affects_the_next(gpt2, tmp_path):
    (data := tmp_path / "a.jsonl").write_text('{"text": "Zoë sees tea. ", "body": "A dog likes rain. "}\n' * 9, "utf-8")
    for name, flags in {
        "plain": "",
        "other": "--columns text=body --encoding cp1252 --kernels false",
        "again": "",
    }.items():
        train_gpt2.main(gpt2(tmp_path / name, "--steps 1 --data", data, flags))
        assert context == Context()
    assert metric(tmp_path / "plain") == metric(tmp_path / "again") != metric(tmp_path / "other")
    train_gpt2.parse_args(words("--columns text=body --encoding cp1252"))
    assert context == Context()


@slow
def test_rooms_gpt2_loads_nothing_of_pictures_or_the_other_wings():
    loaded = python(["-c", "import sys, train_gpt2; print(*sys.modules)"])
    assert "plaintrain.gpt2" in loaded and not re.search(r"plaintrain\.(vlm|cogvideox|decoding|planner)", loaded)
