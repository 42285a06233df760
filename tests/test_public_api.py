"""docs/api.md is today's API. Lines there may grow, and none may lose anything."""

import argparse
import inspect

import transformer
from tests.helpers import blocks
from transformer.cli.main import _COMMANDS, _parser
from transformer.serving.app import make_app
from transformer.serving.limits import Limits
from transformer.training.live_run import Run


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    return str(inspect.Signature(bare))


def listed(title):
    """A line that is indented goes on from the one before."""
    (block,) = (one for one in blocks("api.md", "text") if one.startswith(title))
    return " ".join(block.split("\n    ")).splitlines()


def test_each_python_name_is_listed_with_its_arguments():
    lines, roots = listed("load_config"), set()
    for line in lines:
        root, *names = line.partition("(")[0].split(".")
        found = Run if root == "run" else getattr(transformer, root)
        roots.add(root)
        for name in names:
            found = getattr(found, name)
        if "(" in line:
            arguments = signature(found.__init__ if inspect.isclass(found) else found)
            assert line == ".".join([root, *names]) + arguments
    assert roots == {*transformer.__all__, "run"}


def flags_of(command):
    (commands,) = (
        one for one in _parser([command])._actions if isinstance(one, argparse._SubParsersAction)
    )
    actions = commands.choices[command]._actions[1:]  # after --help
    return [flag for one in actions for flag in one.option_strings or [one.metavar or one.dest]]


def test_each_command_is_listed_with_its_flags():
    lines = {name: words for name, *words in map(str.split, listed("CONFIG"))}
    groups = {name: lines.pop(name) for name in list(lines) if name.isupper()}
    found = {
        command: {flag for word in words for flag in groups.get(word, [word])}
        for command, words in lines.items()
    }
    assert found == {command: set(flags_of(command)) for command in _COMMANDS}


def test_each_route_is_listed_with_its_fields():
    described = make_app(None, Limits(), None).openapi()
    routes = {f"{verb.upper()} {path}" for path, one in described["paths"].items() for verb in one}
    lines = dict(line.partition(": ")[::2] for line in listed("POST"))
    assert {name for name in lines if "/" in name} == routes
    for name, schema in (("POST /translate", "Request"), ("its answer", "Answer")):
        fields = described["components"]["schemas"][f"Translation{schema}"]["properties"]
        assert lines[name].split() == list(fields)
