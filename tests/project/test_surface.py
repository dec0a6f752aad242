"""The public surface. Removing or changing a line of surface.txt needs an upgrade step in CHANGELOG.md."""

import argparse
import inspect
import json
import re

import attrs
from support import ROOT, run

import builtin_plugins.distributed
import core
import core.testing
from core._cli.main import build_parser
from core._contracts import hookspecs
from core._data.loader import Loader


def signature(function):
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def members(name, kind):
    own = {each for base in kind.__mro__ if base.__module__ != "builtins" for each in vars(base)}
    documented = re.findall(r"^    (\w+):", (inspect.getdoc(kind) or "").partition("Attributes:")[2], re.MULTILINE)
    if "__init__" in own and kind is not Loader:
        yield f"{name}{signature(kind)}"
    for member in own | set(documented):
        if not member.startswith("_"):
            found = inspect.getattr_static(kind, member, None)
            is_method = inspect.isfunction(found) or isinstance(found, classmethod)
            yield f"{name}.{member}{signature(getattr(kind, member)) if is_method else ''}"


def python_names():
    for module in (core, core.testing, builtin_plugins.distributed):
        for name in module.__all__:
            item, full = getattr(module, name), f"{module.__name__}.{name}"
            yield full
            if inspect.isclass(item):
                yield from members(full, item)
            elif inspect.isfunction(item):
                yield f"{full}{signature(item)}"
    yield from members("a prepared loader", Loader)
    yield from (f"hook {hook}{signature(getattr(hookspecs, hook))}" for hook in hookspecs.HOOKS)


def flags():
    [commands] = [each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction)]
    for name, parser in commands.choices.items():
        yield from (f"core {name} {word}" for each in parser._actions for word in each.option_strings or [each.metavar])


def json_keys():
    listing = json.loads(run("core", "list-plugins", "--json").stdout)
    for key, value in listing.items():
        yield f"list-plugins --json: {key}"
        yield from (f"list-plugins --json: {key}[].{inner}" for inner in (value[0] if value else ()))
    yield from (f"check --json: {field.name}" for field in attrs.fields(core.testing.Report))
    yield from (f"check --json: checks[].{field.name}" for field in attrs.fields(core.testing.Result))


def surface():
    return sorted({*python_names(), *flags(), *json_keys()})


def test_the_surface_is_what_was_promised():
    assert surface() == (ROOT / "tests/surface.txt").read_text().splitlines()
