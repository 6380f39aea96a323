"""Name tokens offline, from what the capture kept of the tokenizer."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable
from functools import cached_property

from ...store.files import DamagedRecord
from ...store.rank import Rank
from ...store.records import TokenizerRecord

_MAX_VOCABULARY_BYTES = 256 << 20
# Byte-level BPE spells a byte that does not print as a character from 256 on.
_UNPRINTED = [n for n in range(256) if not (33 <= n <= 126 or 161 <= n <= 172 or n >= 174)]
_BYTE_OF = {chr(256 + at): n for at, n in enumerate(_UNPRINTED)}


class Vocabulary:
    """A recorded tokenizer's vocabulary and special ids. It cannot tokenise."""

    def __init__(self, record: TokenizerRecord) -> None:
        self._record = record
        self.size = record.size
        self.base_size = record.base_size
        self.roles = record.roles
        self.added = record.added

    @cached_property
    def _vocabulary(self) -> dict[int, str]:
        try:
            packed = self._record.blobs()["vocabulary"].data
            pairs = json.loads(zlib.decompressobj().decompress(packed, _MAX_VOCABULARY_BYTES))
            return {int(index): str(text) for index, text in pairs}
        except (DamagedRecord, KeyError, ValueError, TypeError, zlib.error, RecursionError):
            return {}

    def token(self, index: object) -> str | None:
        return self._vocabulary.get(index) if isinstance(index, int) else None

    def is_special(self, index: int) -> bool:
        return index in self._record.special

    def role(self, index: int) -> str | None:
        """Return what a token is for, such as "pad", or None for an ordinary one."""
        for role, held in self.roles.items():
            if held == index:
                return role
        if self.is_special(index):
            return "special"
        return "added" if index in self.added else None

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Return each token as the text that it stands for."""
        return list(map(self._spell, ids))

    @cached_property
    def _word_mark(self) -> str:
        """How the vocabulary marks a word's start or continuation."""
        for mark in ("Ġ", "▁"):
            if any(text.startswith(mark) for text in self._vocabulary.values()):
                return mark
        return "##"

    def _spell(self, index: int) -> str:
        token = self.token(index) or f"<{index}>"
        if index in self.added:
            return token
        if self._word_mark == "Ġ":
            return bytes(_BYTE_OF.get(c, ord(c)) % 256 for c in token).decode(errors="replace")
        if self._word_mark == "▁":
            return token.replace("▁", " ")
        return f" {token}".removeprefix(" ##")


def tokenizer_for(rank: Rank, index: object) -> Vocabulary | None:
    """Return the rank's tokenizer.

    Of several, it is the only one that knows ``index``: a guess could name the wrong token.
    """
    try:
        found = [Vocabulary(rank.tokenizer(name)) for name in rank.info.tokenizers]
    except DamagedRecord:
        return None
    if len(found) > 1:
        found = [tokenizer for tokenizer in found if tokenizer.token(index) is not None]
    return found[0] if len(found) == 1 else None
