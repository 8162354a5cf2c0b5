"""Lists what a program can rely on: public names with their arguments, and flags with their choices.

To record a release, run this in its checkout:    PYTHONPATH=. python tests/interface.py > tests/released/COMMIT.txt
"""

import ast
import importlib
import inspect
import sys
from pathlib import Path
from unittest import mock

TRAINERS = ["train_gpt2", "train_vlm", "train_cogvideox"]
MODULES = ["kernels", "dist", *TRAINERS]


def defined_in(body):
    """(name, statement) for each public name that these statements define. Imports are not ours to keep."""
    for statement in body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names = [statement.name]
        elif isinstance(statement, ast.Assign):
            names = [x.id for target in statement.targets for x in ast.walk(target) if isinstance(x, ast.Name)]
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            names = [statement.target.id]
        else:
            names = []
        yield from ((name, statement) for name in names if name == "__call__" or not name.startswith("_"))


def find(dotted):
    module, *path = dotted.split(".")
    found = importlib.import_module(module)
    for name in path:
        found = getattr(found, name)
    return found


def arguments(function):
    """Such as ["x", "steps=5", "*", "dtype=None"]. A default that is not a plain value is written as `...`."""
    function = getattr(function, "_init_fn", function)  # a custom operator hides its signature
    try:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):  # a decorator's wrapper
            parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a property, or a class that has no constructor of its own
        return None
    bare = []
    for parameter in parameters:
        is_plain = parameter.default is parameter.empty or type(parameter.default) in (bool, int, float, str)
        default = parameter.default if is_plain or parameter.default is None else ...
        bare.append(parameter.replace(annotation=parameter.empty, default=default))
    listed = str(inspect.Signature(bare))[1:-1].replace("=Ellipsis", "=...")
    return listed.split(", ") if listed else []


def describe_names(prefix, body):
    for name, statement in defined_in(body):
        if not hasattr(find(prefix), name):  # a dataclass's field, which its constructor lists
            continue
        dotted = f"{prefix}.{name}"
        listed = arguments(find(dotted)) if isinstance(statement, ast.FunctionDef | ast.ClassDef) else None
        yield dotted if listed is None else f"{dotted}({', '.join(listed)})"
        if isinstance(statement, ast.ClassDef):
            yield from describe_names(dotted, statement.body)


def parser_of(trainer):
    parser_class = importlib.import_module("plaintrain.cli").Parser
    with mock.patch.object(parser_class, "parse", autospec=True, side_effect=StopIteration) as parse:
        try:
            find(f"{trainer}.parse_args")([])
        except StopIteration:
            return parse.call_args.args[0]


def flags(trainer):
    """Each spelling that the trainer takes, and its choices if it has any."""
    parser = parser_of(trainer)
    actions = parser._option_string_actions
    return {spelling: list(map(str, actions[name].choices or [])) for spelling, name in parser.aliases.items()}


def describe():
    for module in MODULES:
        source = Path(find(module).__file__).read_text(encoding="utf-8")
        yield from describe_names(module, ast.parse(source).body)
    for trainer in TRAINERS:
        for spelling, choices in sorted(flags(trainer).items()):
            yield " ".join([trainer, spelling, *choices])


if __name__ == "__main__":
    sys.stdout.writelines(f"{line}\n" for line in describe())
