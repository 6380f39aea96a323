"""Find credentials, and keep them out of captures and reports.

A secret is known in three ways. Its name says so, as in ``password: x`` or ``?sig=x``. It has the
shape of a well-known key. Or it is the value of an environment variable and does not read as words.

Names alone are not enough in machine learning, where most keys and tokens are no credentials, and a
traceback's ``next_token = sample(logits)`` is evidence. So the less a name says, the more its value
must look like a secret.
"""

from __future__ import annotations

import enum
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator

REDACTED = "<redacted>"
SHORTEST_SECRET = 8  # unless its name leaves no doubt
SHORTEST_PASSWORD = 4

TextSpan = tuple[int, int]


class _NameHint(enum.IntEnum):
    """What a name says about its value."""

    NOTHING = 0
    KEY = 1  # most often a mapping's
    TOKEN = 2  # often a vocabulary's
    CREDENTIAL = 3


# These match a name in lower case, with one underscore between its words.
_CREDENTIAL = re.compile(
    r"passw(or)?d|passphrase|secret(?!ar)|credential|(api|access|private)_?key"
    r"|(^|_)(auth|authorization|pwd|cookies?|dsn|jwt|creds|webhook(_url)?)$|_(pass|pw|pat)$"
    r"|(^|_)(api|access|auth|refresh|session|security|bearer|oauth|bot|hf|hub|gh|github|gitlab|slack"
    r"|wandb|license|account|signing|encryption|subscription|app|ssh|sas)_?(key|token)$"
)
_ORDINARY = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|image|video|audio|start|stop|end|eot|special|placeholder"
    r"|initializer|max|min|num|per|next|last|first|new)_?token$"
    r"|(^|_)(text|label|image|caption|prompt|input|output|target|column|metric|sort|group|cache"
    r"|partition|primary|public)_key$"
    r"|(^|_)(forward|backward|fwd|bwd|first|second|single|one|two|multi|per|low|high|band)_pass$"
    r"|_(file|path|dir|folder|home|root|sock|error|exception|warning|len|length|size|dim)$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\W_]+")

# Their values describe the machine, and a log cannot be read without them.
_SYSTEM_VARIABLE = re.compile(
    r"(OLD)?PWD|USER(NAME)?|LOGNAME|HOST(NAME)?|MASTER_ADDR|CONDA_DEFAULT_ENV|\w*_VISIBLE_DEVICES"
    r"|SLURM\w*_(NODE\w*|HOST)"
)
_SWITCHES = (
    "true", "false", "none", "null", "yes", "no", "on", "off", "0", "1", "enabled", "disabled", "",
)  # fmt: skip
_NUMBERS = re.compile(r"(?!.*\d{12})[\d\s.,:;+\-\[\]()ex]*")
_SEPARATORS = re.compile(r"[-_./:,;=+@ ]+")
# As in `classification`, `bfloat16`, `LlamaForCausalLM`, `8B` and `256color`.
_WORD = re.compile(
    r"([a-z]{1,15}|(?:[A-Z][a-z]{2,14})+[A-Z]{0,3}|[A-Z][a-z]?|[A-Z]{2,3})(\d{1,4}[a-zA-Z]?)?"
    r"|\d{1,4}([a-z]{1,8}|[A-Z]{1,2})|\d{0,11}"
)
_PLACEHOLDER = re.compile(r"<.*>|\{\w*\}")
_MARKUP = re.compile(r"^[<\[]|[{`]")  # as in a vocabulary's `<|endoftext|>` and `[PAD]`
_OPTION = re.compile(r"-[\w.-]+")
_LONGEST_WORDS = 64
_LONGEST_KEY = 500  # of a mapping

_SHAPES = re.compile(
    # The keys of well-known services, and a JWT.
    r"\b(hf_[A-Za-z0-9]{16,}|sk-[A-Za-z0-9_-]{16,}|gh[pousr]_[A-Za-z0-9]{20,}"
    r"|(AKIA|ASIA)[A-Z0-9]{16}|(github_pat_|glpat-|xox[abeprs]-|AIza|wandb_v1_)[\w-]{16,}"
    r"|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    # What stands before the @ of a URL.
    r"|(?<=://)([^/\s:@]{0,200}:[^/\s]{1,500}|[\w-]{20,200})(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+"
    r"|(?<=PRIVATE KEY-----)(?:[\s\\]+[\w+/=]{16,})+(?:[\s\\]+[\w+/=]+(?=[\s\\n]+-----END))?"
)
_NAME_AND_SEPARATOR = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?=(?P<separator>
        (?:\\?["'])?\]?[ \t]*                                             # name=, "name":
          (?::[\w\ |\[\]]{1,40}=[ ]*(?=[rbfu]{0,2}["'])|=>|==?|:=?)[ \t]*
        | ["'],[ ]*(?=[rbfu]{0,2}["'])                                    # ("name", "value")
        | [ ]+(?:\.{3,}|[|│])[ ]+                                         # a table's row
        | [ ]+(?!-)                                                       # --name value
    ))""",
    re.VERBOSE,
)
_QUOTED = re.compile(
    r"""(?:\[|Secret\w*\()?[rbfu]{0,2}(?P<quote>"{3}|'{3}|\\?["'])"""
    r"""(?P<value>(?:\\.|[^\\\n]|\\$)*?)(?:(?P=quote)|$)""",
    re.MULTILINE,
)
_BARE = re.compile(
    r"""(?i:(?:basic|bearer|token|digest|negotiate)[ ]+)?(?P<value>[^\s"']+?)"""
    r"""(?=[,;&][\w-]+=|[,;.)}\]\\]{0,8}(?:[\s"'\x1b]|$))"""
)
_IN_A_QUERY = re.compile(r"""(?P<value>[^\s"'&#)<>]+)""")
_REST_OF_LINE = re.compile(r"""(?P<value>[^\r\n"']{1,4000})""")
_CODE = re.compile(
    r"[A-Za-z_][\w.]*[(\[]|[{(\[<]|\$[{(]|\$[A-Z_]+\b|\*{3}|(self|args|cfg|config)\."
)


@functools.lru_cache(maxsize=4096)
def _hint_of(name: str) -> _NameHint:
    words = _WORD_BREAK.sub("_", name).strip("_").lower()
    if _ORDINARY.search(words) or _SYSTEM_VARIABLE.fullmatch(name):
        return _NameHint.NOTHING
    if _CREDENTIAL.search(words):
        return _NameHint.CREDENTIAL
    last = words.rpartition("_")[2]
    if last in ("key", "pass") or last.endswith("token"):
        if name.startswith("-") or (name.isupper() and "_" in name):  # an option or a variable
            return _NameHint.CREDENTIAL
        return _NameHint.TOKEN if last.endswith("token") else _NameHint.KEY
    return _NameHint.KEY if last in ("sig", "signature", "sas") else _NameHint.NOTHING


def reads_as_words(value: str) -> bool:
    """Whether ``value`` is like `bert-base-uncased`, as opposed to a key that a machine made."""
    if value.isupper():
        value = value.lower()
    return len(value) < _LONGEST_WORDS and all(map(_WORD.fullmatch, _SEPARATORS.split(value)))


def _is_path(value: str) -> bool:
    """Whether the value starts in a folder that exists. A key in base64 may hold slashes too."""
    if "/" not in value:
        return False
    if value.startswith("~/"):
        value = os.path.expanduser(value)
    start = re.match(r"[:/]*[^/:]+", value)
    return start is not None and os.path.isdir(start[0].lstrip(":"))


def _is_too_plain(value: str) -> bool:
    """Whether the value can be a secret only under a name that leaves no doubt."""
    if len(value) < SHORTEST_SECRET or value.lower() in _SWITCHES:
        return True
    return _NUMBERS.fullmatch(value) is not None


def _is_secret(hint: _NameHint, value: str) -> bool:
    if hint is _NameHint.NOTHING:
        return False
    if value.lower() in _SWITCHES or value == REDACTED or _is_path(value):
        return False
    if hint is _NameHint.CREDENTIAL or len(value) > _LONGEST_KEY:
        return not _PLACEHOLDER.fullmatch(value)
    if _is_too_plain(value) or _MARKUP.search(value):
        return False
    is_variable_name = hint is _NameHint.KEY or re.fullmatch(r"[a-z]\w*[_.][\w.]+", value)
    return not (is_variable_name and reads_as_words(value))


def is_secret_setting(name: object, value: object) -> bool:
    """Whether an attribute or a mapping's entry holds a secret, going by its name."""
    if not (isinstance(name, str) and isinstance(value, str)) or len(value) < SHORTEST_PASSWORD:
        return False
    if len(name) > 80 or (len(value) < SHORTEST_SECRET and value.isdigit()):
        return False
    return _is_secret(_hint_of(name), value)


def unnamed_in_environment() -> set[str]:
    """The values that could be secrets although their variables' names do not say so."""
    found = set()
    for name, value in list(os.environ.items()):
        if not (_is_too_plain(value) or _SYSTEM_VARIABLE.fullmatch(name) or _is_path(value)):
            found.add(value)
    return found - named_in_environment()


def named_in_environment() -> set[str]:
    """The values of the variables that have a secret's name."""
    return {value for name, value in list(os.environ.items()) if is_secret_setting(name, value)}


def secrets_in_environment() -> set[str]:
    """The values to take out of any text.

    Words such as `cross_entropy` stay, or a log would lose its sense.
    """
    unnamed = {value for value in unnamed_in_environment() if not reads_as_words(value)}
    return unnamed | named_in_environment()


def secrets_in_command(command: list[str]) -> set[str]:
    """The values of options with a secret's name, also inside a shell string, a URL or JSON."""
    found = set()
    for flag, value in zip(command, command[1:]):
        is_option = _OPTION.fullmatch(flag) and not value.startswith("--")
        if is_option and _is_secret(_hint_of(flag), value):
            found.add(value)
    for word in command:
        flag, _, value = word.partition("=")
        if _OPTION.fullmatch(flag) and _is_secret(_hint_of(flag), value):
            found.add(value)  # whole, as it may hold spaces
        else:
            found |= secrets_in_text(word)
    return found


def secrets_in_text(text: str, is_code: bool = False) -> set[str]:
    """The values that ``text`` itself shows to be secrets. In code, only string literals count."""
    return {text[start:end] for start, end in _spans(text, is_code)}


def _spans(text: str, is_code: bool) -> Iterator[TextSpan]:
    yield from (match.span() for match in _SHAPES.finditer(text))
    done = 0
    for match in _NAME_AND_SEPARATOR.finditer(text):
        if match.start() >= done and (span := _secret_after(match, is_code)):
            done = span[1]
            yield span


def _secret_after(match: re.Match[str], is_code: bool) -> TextSpan | None:
    """Where the value of the name in ``match`` lies, if it is a secret."""
    text = match.string
    name, separator = match.group("name", "separator")
    if separator.isspace() and not name.startswith("--"):
        return None
    hint = _hint_of(name)
    start = match.end("separator")
    if hint is _NameHint.NOTHING:
        return _variable_at(text, name, start)
    before = text[max(match.start() - 5, 0) : match.start()]
    if separator == "=" and before.endswith(("?", "&", "&amp;")):
        hint = _NameHint.CREDENTIAL
        value = _IN_A_QUERY.match(text, start)
    else:
        if is_code and name.lower() == "token":
            hint = _NameHint.CREDENTIAL
        value = _QUOTED.match(text, start) or _bare_value(match, is_code)
    if value is None or not _is_secret(hint, value["value"]):
        return None
    return value.span("value")


def _bare_value(match: re.Match[str], is_code: bool) -> re.Match[str] | None:
    text = match.string
    name, separator = match.group("name", "separator")
    start = match.end("separator")
    if _CODE.match(text, start) or (is_code and not _is_in_string_or_comment(text, start)):
        return None
    value = _BARE.match(text, start)
    if value is None or value["value"] == name:
        return None
    line_so_far = text[max(match.start() - 40, 0) : match.start()].rpartition("\n")[2]
    has_own_line = separator.startswith(":") and not line_so_far.strip()
    if name.lower().endswith("cookie") or (has_own_line and "pass" in name.lower()):
        return _REST_OF_LINE.match(text, start)  # these may hold spaces
    return value


def _is_in_string_or_comment(code: str, at: int) -> bool:
    line = code[code.rfind("\n", 0, at) + 1 : at]
    return bool(line.count('"') % 2 or line.count("'") % 2 or "#" in line)


def _variable_at(text: str, name: str, start: int) -> TextSpan | None:
    """Where a dump of the environment shows a value that could be a secret."""
    value = os.environ.get(name, "") if name.isupper() else ""
    if text.startswith(("'", '"'), start):
        start += 1
    is_shown = len(value) >= SHORTEST_SECRET and text.startswith(value, start)
    if is_shown and value in unnamed_in_environment():
        return start, start + len(value)
    return None


def _occurrence_of(secret: str) -> str:
    """A pattern for ``secret``.

    A short one must stand alone, or it would shred the text around it.
    """
    if len(secret) >= SHORTEST_SECRET:
        return re.escape(secret)
    return rf"(?<![\w.]){re.escape(secret)}(?!\.?\w)"


def redact(text: str, secrets: Iterable[str], is_code: bool = False) -> str:
    """``text`` without ``secrets``, and without those that it shows by name or shape.

    Lines stay lines.
    """
    spans = list(_spans(text, is_code))
    shown = {text[start:end] for start, end in spans}
    repeatable = [
        value for value in shown if len(value) >= SHORTEST_SECRET and not reads_as_words(value)
    ]
    for secret in {*secrets, *repeatable[:100]}:
        for spelling in {secret, repr(secret)[1:-1]}:
            if spelling and spelling in text:
                spans += [match.span() for match in re.finditer(_occurrence_of(spelling), text)]
    pieces = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], REDACTED]
        pieces.append("\n" * text.count("\n", max(start, done), end))
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def redact_code(line: str, secrets: Iterable[str]) -> str:
    """Redact a line of Python, where a name's value is a secret only if it is a literal."""
    return redact(line, secrets, is_code=True)


def known_secrets() -> frozenset[str]:
    """The secrets of this process's environment and command."""
    return frozenset(secrets_in_environment() | secrets_in_command(sys.orig_argv))


@functools.lru_cache(maxsize=1)
def _long_secrets(_variables: int) -> tuple[str, ...]:
    """Return the known secrets that are long enough to search for.

    The number of variables renews the cache, as a job may load more of them from a file.
    """
    return tuple(secret for secret in known_secrets() if len(secret) >= SHORTEST_SECRET)


def screened(text: str, name: object = None) -> str:
    """Return a string of a batch or a model's state as it may be stored. ``name`` is its key.

    This is quick enough for every step: only a URL, or a text with a known secret, is parsed.
    """
    names_a_credential = type(name) is str and _hint_of(name) is _NameHint.CREDENTIAL
    if names_a_credential and is_secret_setting(name, text):
        return REDACTED
    if len(text) < SHORTEST_SECRET:
        return text
    secrets = _long_secrets(len(os.environ))
    if "://" in text or any(map(text.__contains__, secrets)):
        return redact(text, secrets)
    return text
