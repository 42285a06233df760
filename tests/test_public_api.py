"""Today's code keeps all that a release offered, and docs/api.md describes today's code."""

import hashlib
import inspect

import pytest

import transformer
from tests import public_surface as surface

# The SHA-256 of each release's lines in fixtures/public_api.txt. Add entries, but change none.
RELEASE_DIGESTS = {
    "0.1.0": "2a49bfbe6ac8dad2a5404443f871de7819fc4957529926e5cbfdf6daa1f3e942",
}


def broken_promises(pinned, today):
    """A promise is broken when a fact is lost, or when a released subject requires more."""
    subjects = {line.partition(": ")[0] for line in pinned}
    lost = [f"lost: {line}" for line in pinned - today if ": requires " not in line]
    newly_required = [
        f"new: {line}"
        for line in today - pinned
        if ": requires " in line and line.partition(": ")[0] in subjects
    ]
    return sorted(lost + newly_required)


def pinned_for(topic):
    lines = {line for line in surface.pinned_lines() if line.startswith((f"{topic} ", f"{topic}:"))}
    assert lines
    return lines


def test_the_pinned_surface_only_grows():
    digests = {
        release: hashlib.sha256("\n".join(lines).encode()).hexdigest()
        for release, lines in surface.pinned_releases().items()
    }
    assert digests == RELEASE_DIGESTS
    checked = set().union(*map(pinned_for, [*surface.LINES_OF, "run"]))
    assert checked == surface.pinned_lines()


@pytest.mark.parametrize("topic", surface.LINES_OF)
def test_what_was_released_is_still_there(topic):
    assert broken_promises(pinned_for(topic), set(surface.LINES_OF[topic]())) == []


@pytest.mark.slow
def test_a_run_has_the_released_attributes_files_and_fields(tmp_path):
    assert broken_promises(pinned_for("run"), set(surface.run_lines(tmp_path))) == []


def test_a_removed_flag_breaks_a_promise(monkeypatch):
    actions = surface.command_actions()
    actions["translate"] = [action for action in actions["translate"] if action.dest != "shard"]
    monkeypatch.setattr(surface, "command_actions", lambda: actions)
    assert broken_promises(pinned_for("command"), set(surface.command_lines())) == [
        "lost: command translate: takes --shard with a value"
    ]


@pytest.mark.parametrize(
    ("load_config", "is_broken"),
    [
        (lambda path, overrides=(), added=None: None, False),
        (lambda path=None, overrides=(): None, False),
        (lambda path: None, True),
        (lambda file, overrides=(): None, True),
        (lambda path, added=None, overrides=(): None, True),
        (lambda path, *, overrides=(): None, True),
        (lambda path, /, overrides=(): None, True),
        (lambda path, overrides=None: None, True),
        (lambda path, overrides=(), *, added: None, True),
    ],
)
def test_a_signature_may_only_accept_more(load_config, is_broken, monkeypatch):
    monkeypatch.setattr(transformer, "load_config", load_config)
    assert bool(broken_promises(pinned_for("python"), set(surface.python_lines()))) == is_broken


def test_each_python_name_is_listed_with_its_arguments():
    roots = set()
    for line in surface.documented("load_config"):
        name = line.partition("(")[0]
        found = surface.resolve(name)
        roots.add(name.partition(".")[0])
        if "(" in line:
            parameters = surface.parameters_of(found)
            bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
            assert line == f"{name}{inspect.Signature(bare)}"
    assert roots == {*transformer.__all__, "run"}


def test_each_command_is_listed_with_its_flags():
    lines = {name: words for name, *words in map(str.split, surface.documented("CONFIG"))}
    groups = {name: lines.pop(name) for name in list(lines) if name.isupper()}
    listed = {
        command: {flag for word in words for flag in groups.get(word, [word])}
        for command, words in lines.items()
    }
    assert listed == {
        command: {flag for action in actions for flag in action.option_strings or [action.metavar]}
        for command, actions in surface.command_actions().items()
    }


def test_each_route_is_listed_with_its_fields():
    described = surface.server_app().openapi()
    paths = described["paths"]
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    lines = dict(line.partition(": ")[::2] for line in surface.documented("POST"))
    assert {name for name in lines if "/" in name} == routes
    for name, schema in (("POST /translate", "Request"), ("its answer", "Answer")):
        fields = described["components"]["schemas"][f"Translation{schema}"]["properties"]
        assert lines[name].split() == list(fields)
