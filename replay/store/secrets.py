"""Keep credentials out of a capture."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

REDACTED = "<redacted>"
_NAME = re.compile(
    r"secret|passw(or)?d|credential|(^|[^a-z])(auth|authorization|pwd|key|apikey|[a-z]*token)$|api[-_]?key|access[-_]?key",
    re.IGNORECASE,
)
_VOCABULARY = re.compile(r"(^|[^a-z])(pad|eos|bos|unk|sep|cls|mask|image|start|stop)[-_]?token$", re.IGNORECASE)
_SHAPES = re.compile(
    r"\b(hf_[A-Za-z0-9]{16,}|sk-[A-Za-z0-9_-]{16,}|gh[pousr]_[A-Za-z0-9]{20,}|(AKIA|ASIA)[A-Z0-9]{16})"
    r"|(?<=://)[^/\s:@]{0,200}:[^/\s@]{1,500}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
)
_VALUE = r"(\"[^\"]*\"|'[^']*'|[^\s\"',&;}]+)"
_ASSIGNMENT = re.compile(rf"(?<![\w.-])(?=(--[\w.-]{{1,80}})( +)(?!-){_VALUE}|([\w.-]{{1,80}})(=|[\"']: *){_VALUE})")


def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name)) and not _VOCABULARY.search(name)


def is_secret_setting(name: object, value: object) -> bool:
    """Stricter than ``is_secret_name``: inside a model, keys and tokens are mostly not credentials."""
    if not (isinstance(name, str) and isinstance(value, str)) or len(value) < 8 or value.startswith(("<", "[")):
        return False
    lookup_key = name.lower().endswith("key") and not re.search("api|access|secret|private|wandb|auth", name.lower())
    return is_secret_name(name) and not lookup_key


def looks_secret(text: str) -> bool:
    return bool(_SHAPES.search(text))


def secrets_in_environment() -> set[str]:
    return {value for name, value in os.environ.items() if len(value) >= 8 and is_secret_name(name)}


def secrets_in_command(command: list[str]) -> set[str]:
    """Values of secret-looking options, also inside a shell string or a JSON argument."""
    found = {value for flag, value in zip(command, command[1:]) if _takes_secret(flag, value)}
    for word in command:
        for match in _ASSIGNMENT.finditer(word):
            if is_secret_name(match[1] or match[4]):
                found.add((match[3] or match[6]).strip("\"'"))
    return found - {""}


def _takes_secret(flag: str, value: str) -> bool:
    return bool(re.fullmatch(r"-[\w.-]+", flag)) and is_secret_name(flag) and not value.startswith("--")


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        # A short value is replaced only as a whole word, or it would shred the text around it.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<![\w.]){re.escape(secret)}(?![\w.])"
        text = re.sub(pattern, REDACTED, text)
    return _SHAPES.sub(REDACTED, text)
