"""Take secrets out of a pickled model.

A model can hold one anywhere: inside a longer string, as bytes, in an array or in its bytecode. So
the pickle itself is searched, and each secret is overwritten with a mask of the same length. The
pickle stays valid, equal secrets stay equal, and the mask fails the tests that the secret failed.

An environment variable may also hold an ordinary setting, such as `flash_attention_2`, on which the
forward pass branches. Masking that would change the replay, so a value that the code spells stays.
"""

from __future__ import annotations

import functools
import gc
import linecache
import os
import re
import sys
import types
import urllib.parse
from typing import Any

from ...store.secrets import (
    SHORTEST_PASSWORD,
    SHORTEST_SECRET,
    is_secret_setting,
    named_in_environment,
    reads_as_words,
    secrets_in_command,
    secrets_in_text,
    unnamed_in_environment,
)

_SHORTEST_TESTED = 3  # of a string that code looks for in a setting, as in `name.startswith("vit")`
_LONGEST_PARSED = 20_000


class Masker:
    """A collector of the strings and code that go into a pickle, which then masks its secrets."""

    def __init__(self) -> None:
        self._named = named_in_environment() | secrets_in_command(sys.orig_argv)
        self._hard_coded: set[str] = set()
        self._texts: set[str] = set()
        self._literals: set[str] = set()
        self._identifiers: set[str] = set()
        self._code_files: set[str] = set()

    def note_text(self, text: str) -> None:
        if SHORTEST_SECRET <= len(text) <= _LONGEST_PARSED:
            self._texts.add(text)

    def note_mapping(self, mapping: dict[Any, Any]) -> None:
        for name, value in dict.items(mapping):
            if type(value) is bytes and len(value) <= _LONGEST_PARSED and value.isascii():
                value = value.decode()
            if type(value) is str and is_secret_setting(name, value):
                self._named.add(value)

    def note_code(self, code: types.CodeType) -> None:
        """Note a function's literals. Bytecode does not show their names, so its source is read."""
        self._code_files.add(code.co_filename)
        for constant in code.co_consts:
            for item in constant if isinstance(constant, (tuple, frozenset)) else (constant,):
                if type(item) is str:
                    self._literals.add(item)
                    self.note_text(item)
        for number in {number for _, _, number in code.co_lines() if number}:
            line = linecache.getline(code.co_filename, number)
            shown = secrets_in_text(line, is_code=True) & self._literals
            self._hard_coded |= {value for value in shown if len(value) >= SHORTEST_SECRET}

    def note_identifier(self, dotted: str) -> None:
        """Note the name of a class, a function or a module, without which no pickle loads."""
        self._identifiers.update(dotted.split("."))

    def secrets(self, mentioned: set[str]) -> set[str]:
        """Return the values to mask.

        ``mentioned`` has the names and strings in the code that the forward pass can reach.
        """
        found = self._hard_coded - self._identifiers
        for value in self._named - self._identifiers:
            is_a_word_of_the_code = value in mentioned and (
                value.isalpha() or value not in self._literals
            )
            if len(value) >= SHORTEST_PASSWORD and not is_a_word_of_the_code:
                found.add(value)
        for value in unnamed_in_environment() - self._identifiers - mentioned:
            if not self._is_setting(value):
                found.add(value)
        return found | {urllib.parse.quote(_utf8(value), safe="") for value in found}

    def masked(self, pickled: bytes, secrets: set[str]) -> bytes:
        """Return ``pickled`` without ``secrets``, or any that its strings show by name or shape."""
        for text in sorted(self._texts, key=lambda text: (-len(text), text)):
            if shown := secrets_in_text(text):
                pickled = pickled.replace(_utf8(text), _utf8(_starred(text, shown)))
        masks = 0
        for secret in sorted(secrets, key=lambda value: (-len(value), value)):
            changed = _overwritten(pickled, secret, str(masks).rjust(len(_utf8(secret)), "*"))
            if changed != pickled:  # so that the ranks' other variables do not alter a mask
                masks += 1
            pickled = changed
        return pickled

    def _is_setting(self, value: str) -> bool:
        """Whether an environment variable's value is an ordinary setting, which a replay needs."""
        if not reads_as_words(value):
            return False
        # A job is often named after its script or its folder, and a report must still name those.
        folders = {os.path.dirname(text) for text in self._texts if value in text}
        if any(value in path for path in (*self._code_files, *filter(os.path.isdir, folders))):
            return True
        tested = (literal for literal in self._literals if len(literal) >= _SHORTEST_TESTED)
        if any(literal in value for literal in tested):
            return True
        if not _is_interned(value):
            return False
        # The search takes a moment, so it is spared where nothing is at stake.
        is_held = any(value in text for text in self._texts)
        return not is_held or _is_in_loaded_code(value)


@functools.cache
def _is_interned(word: str) -> bool:
    """Whether code may spell ``word``. Python interns such words, but so does pathlib its parts."""
    copy = "".join(list(word))
    return sys.intern(copy) is not copy


@functools.cache
def _is_in_loaded_code(word: str) -> bool:
    """Whether a function of the process spells ``word``, or a module's registry has that key."""
    for found in gc.get_objects():
        if type(found) is types.FunctionType and _spells(found.__code__, word):
            return True
        if type(found) is types.ModuleType:
            members = list(vars(found).values())
            registries = (member for member in members if issubclass(type(member), dict))
            if any(dict.__contains__(registry, word) for registry in registries):
                return True
    return False


def _spells(constant: object, word: str) -> bool:
    if type(constant) is types.CodeType:
        return word in constant.co_names or _spells(constant.co_consts, word)
    if isinstance(constant, (tuple, frozenset)):
        return any(_spells(item, word) for item in constant)
    return type(constant) is str and constant == word


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _starred(text: str, shown: set[str]) -> str:
    for value in sorted(shown, key=len, reverse=True):
        text = text.replace(value, "*" * len(_utf8(value)))
    return text


def _overwritten(pickled: bytes, secret: str, mask: str) -> bytes:
    """Return ``pickled`` with a mask over the secret: in strings, bytes and NumPy's text."""
    wide = secret.encode("utf-32-le", errors="surrogatepass")
    pickled = pickled.replace(wide, mask[-len(secret) :].encode("utf-32-le"))
    found = _utf8(secret)
    masked = mask.encode()
    if found not in pickled or not reads_as_words(secret):
        return pickled.replace(found, masked)
    # Words may be part of a longer name, which must stay. In bytecode, a string follows its length.
    length = len(found).to_bytes(4, "little")
    pickled = pickled.replace(length + found, length + masked)
    return re.sub(rb"(?<![A-Za-z_])%b(?![A-Za-z_])" % re.escape(found), masked, pickled)
