"""Name tokens offline, from what the capture kept of the tokenizer."""

from __future__ import annotations

import functools
import json
import re
import zlib
from collections.abc import Iterable

from ...store.files import DamagedRecord
from ...store.rank import Rank
from ...store.records import TokenizerRecord

_MAX_VOCABULARY_BYTES = 256 << 20
# Byte-level BPE spells a byte that does not print as a character from 256 on.
_UNPRINTED = [n for n in range(256) if not (33 <= n <= 126 or 161 <= n <= 172 or n >= 174)]
_BYTE_OF = {chr(256 + at): n for at, n in enumerate(_UNPRINTED)}


class Tokenizer:
    def __init__(self, record: TokenizerRecord) -> None:
        self._record = record
        self.size: int = record.size
        self.base_size = record.base_size
        self.roles = {role: index for role, index in record.roles.items() if isinstance(index, int)}
        self.added: list[int] = record.added

    @functools.cached_property
    def _vocabulary(self) -> dict[int, str]:
        try:
            packed = self._record.blobs()["vocabulary"].data
            return {
                int(n): str(text)
                for n, text in json.loads(
                    zlib.decompressobj().decompress(packed, _MAX_VOCABULARY_BYTES)
                )
            }
        except (DamagedRecord, KeyError, ValueError, TypeError, zlib.error, RecursionError):
            return {}

    def token(self, index: object) -> str | None:
        return self._vocabulary.get(index) if isinstance(index, int) else None

    def is_special(self, index: int) -> bool:
        return index in self._record.special

    def role(self, index: int) -> str | None:
        for role, held in self.roles.items():
            if held == index:
                return role
        if self.is_special(index):
            return "special"
        return "added" if index in self.added else None

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Each token as the text that it stands for."""
        tokens = [(index, self.token(index) or f"<{index}>") for index in ids]
        return [text if index in self.added else self._spell(text) for index, text in tokens]

    @functools.cached_property
    def _style(self) -> str:
        starts = {text[:1] if text[:2] != "##" else "##" for text in self._vocabulary.values()}
        return next((mark for mark in ("Ġ", "▁", "##") if mark in starts), "")

    def _spell(self, token: str) -> str:
        if self._style == "Ġ":
            return bytes(_BYTE_OF.get(c, ord(c)) % 256 for c in token).decode(errors="replace")
        return token.replace("▁", " ") if self._style == "▁" else re.sub("^ ##", "", " " + token)


def tokenizer_for(rank: Rank, index: object = None) -> Tokenizer | None:
    """The rank's tokenizer. Of several, the only one that knows ``index``: a guess could name the wrong token."""
    found = []
    for name in rank.info.tokenizers:
        try:
            found.append(Tokenizer(rank.tokenizer(name)))
        except DamagedRecord:
            return None
    knowing = (
        [tokenizer for tokenizer in found if tokenizer.token(index) is not None]
        if len(found) > 1
        else found
    )
    return knowing[0] if len(knowing) == 1 else None
