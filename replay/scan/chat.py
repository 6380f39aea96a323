"""Turn conversations into text with a captured chat template.

The template is data, so it runs in Jinja's sandbox.
"""

from __future__ import annotations

import ast
import datetime
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jinja2.ext
import jinja2.sandbox

from .tokenizer import Tokenizer

Message = dict[str, Any]

CHAT_COLUMNS = ("tools", "chat_template_kwargs")  # a template reads these beside the messages
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's


class TemplateFailure(Exception):
    """The template does not compile, or rejects a conversation."""


def is_chat(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_message, value))


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def as_chat(value: Any) -> list[Message] | None:
    """Return the conversation in a field, or None. It or its messages may be saved as text."""
    if isinstance(value, str) and value.startswith(("[{", "[\n")):
        value = _parsed(value)
    elif isinstance(value, list) and all(map(_is_object_text, value)):
        value = [_parsed(item) for item in value]
    if not is_chat(value):
        return None
    return [message if "role" in message else _from_share_gpt(message) for message in value]


def _is_object_text(item: object) -> bool:
    return isinstance(item, str) and item.startswith("{")


def _from_share_gpt(message: Message) -> Message:
    speaker = str(message["from"])
    return {"role": _ROLES.get(speaker, speaker), "content": message["value"]}


def _parsed(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas saves a list as Python prints it
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def texts_in(value: Any) -> Iterator[str]:
    """Yield the strings in nested lists and objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def render_chat(tokenizer: Tokenizer, chat: list[Message], row: Mapping[str, Any]) -> str:
    """Return what `apply_chat_template` would, given the row's other columns as TRL passes them."""
    tools = row.get("tools")
    if isinstance(tools, str):
        tools = _parsed(tools)
    source = tokenizer.templates.get("default")
    if tools:
        source = tokenizer.templates.get("tool_use", source)
    if source is None:
        raise TemplateFailure("the tokenizer has several, and none is the default")
    variables = {**tokenizer.special_tokens, "documents": None, "add_generation_prompt": False}
    if isinstance(options := row.get("chat_template_kwargs"), dict):
        variables |= options
    try:
        return _compiled(source).render(variables, messages=chat, tools=tools or None)
    except Exception as error:  # a template can fail as any code can
        raise TemplateFailure(" ".join(str(error).split())[:120]) from None


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    """Return a template with the settings, filters and functions that transformers gives it."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _reject
    sandbox.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return sandbox.from_string(source)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Return plain JSON. Jinja's own filter escapes HTML, which would change the tokens."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _reject(message: str) -> None:
    raise TemplateFailure(message)
