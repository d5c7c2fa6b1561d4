"""The public names and signatures are a promise: `public.txt` may grow, and its lines must not change.

After adding to the interface, run ``python -m test.test_public``, which appends the new lines. The line of a signature
that has gained arguments stays, and calls written against it must still bind.
"""

import ast
import importlib
import inspect
import sys
from pathlib import Path

import pytest

import backjac
from backjac import _optional

PINNED = Path(__file__).with_name("public.txt")
PACKAGES = "", ".derivatives", ".distributed", ".errors", ".extensions", ".losses", ".operators", ".optim", ".privacy"
CALLBACKS = "backjac.integrations.lightning", "backjac.integrations.transformers"  # their methods are the stacks' own


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("backjac")


def describe(name, thing, known):
    if not callable(thing):
        yield name
    elif not inspect.isclass(thing):
        yield name + signature(thing)
    elif issubclass(thing, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in thing.__bases__)}"
    else:
        yield name + (signature(thing.__init__) if is_ours(thing.__init__) else "()")
        inherited = {member for base in thing.__mro__[1:] if base in known for member in dir(base)}
        for member, value in inspect.getmembers(thing):
            if member.startswith("_") or member in inherited or member.endswith("_block"):
                continue
            if isinstance(value, property) and is_ours(value.fget):
                yield f"{name}.{member}"
            elif inspect.isroutine(value) and callable(value) and is_ours(value):
                yield f"{name}.{member}{signature(value)}"


def interface():
    exported = {}
    for package in PACKAGES:
        module = importlib.import_module("backjac" + package)
        names = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        exported.update({f"backjac{package}.{name}": getattr(module, name) for name in sorted(names)})
    known = [thing for thing in exported.values() if inspect.isclass(thing)]
    callbacks = [f"{m}.ExtractCallback{signature(importlib.import_module(m).ExtractCallback)}" for m in CALLBACKS]
    callbacks += [f"{m}.make_private{signature(importlib.import_module(m).make_private)}" for m in CALLBACKS]
    return [line for name, thing in exported.items() for line in describe(name, thing, known)] + callbacks


def test_names_and_signatures():
    assert sorted(set(interface()) - set(PINNED.read_text().splitlines())) == []


def arguments(line):
    """The names of the positional and of the keyword-only arguments, those without a default, and the ``*`` ones."""
    found = ast.parse(f"def f{line[line.index('(') :]}: pass").body[0].args
    positional, keywords = [each.arg for each in found.args], [each.arg for each in found.kwonlyargs]
    required = positional[: len(positional) - len(found.defaults)]
    required += [name for name, default in zip(keywords, found.kw_defaults) if default is None]
    return positional, set(keywords), set(required), {each.arg for each in (found.vararg, found.kwarg) if each}


def test_calls_written_against_earlier_signatures_still_bind():
    lines = interface()
    current = {line.partition("(")[0]: line for line in lines}
    for line in set(PINNED.read_text().splitlines()) - set(lines):
        old, new = arguments(line), arguments(current[line.partition("(")[0]])
        assert new[0][: len(old[0])] == old[0] and old[1] <= {*new[0], *new[1]}, line
        assert new[2] <= old[2] and old[3] <= new[3], line


def test_import_gives_the_subpackages():
    assert all(inspect.ismodule(getattr(backjac, package[1:])) for package in PACKAGES[1:])


def test_a_missing_optional_dependency_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse.linalg", None)
    with pytest.raises(ModuleNotFoundError, match=r"scipy.*\[scipy\]"):
        _optional.require("scipy.sparse.linalg", extra="scipy")


if __name__ == "__main__":
    PINNED.write_text("\n".join(dict.fromkeys([*PINNED.read_text().splitlines(), *interface()])) + "\n")
