"""Render a model's chat template in Jinja's sandbox, with the same settings as transformers."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Sequence
from typing import Any

from transformer.text.chat.conversation import Message
from transformer.utils.errors import UserError
from transformer.utils.extras import import_extra


def render_template(template: str, messages: Sequence[Message], **variables: Any) -> str:
    """Return the text of `messages`. Raise a UserError if the template fails or refuses them."""
    environment = _environment()
    try:
        compiled = _compile(environment, template)
        return str(compiled.render(messages=messages, tools=None, documents=None, **variables))
    except Exception as error:  # A template is a program, and can raise any exception.
        raise UserError(
            f"the model's chat template failed: {str(error)[:300].rstrip('.')}. Change the "
            "messages, or turn the template off with --no-chat (data.chat: false in a config)."
        ) from error


@functools.lru_cache(maxsize=8)
def _compile(environment: Any, template: str) -> Any:
    return environment.from_string(template)


@functools.cache
def _environment() -> Any:
    import_extra("jinja2", "hub", "a chat template")
    from jinja2 import TemplateError, ext, nodes, sandbox

    class GenerationTag(ext.Extension):
        """Accepts the tag with which some templates mark the answers, and keeps its content."""

        tags = {"generation"}  # noqa: RUF012 (Jinja defines this attribute.)

        def parse(self, parser: Any) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def refuse(reason: str) -> None:
        raise TemplateError(reason)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    # Jinja's own filter would escape the characters of HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment
