"""Find the few lines of a log that are worth parsing."""

from __future__ import annotations

from collections.abc import Iterable

_LOWER_CASE = bytes(range(256)).lower()
_PIECE = 2048  # no statement that matters reaches further than this from its keyword
_LONGEST_KEYWORD = 32


class Sieve:
    def __init__(self, keywords: Iterable[str]) -> None:
        """Keywords are in lower case, without digits."""
        self._keywords = [keyword.encode() for keyword in keywords]

    def flag_lines(self, text: str) -> list[bool]:
        """Return for each line whether it holds a keyword."""
        # Without their digits, the lines of a long run collapse to a few shapes, each searched only once.
        shapes = text.encode(errors="replace").translate(_LOWER_CASE, b"0123456789").split(b"\n")
        distinct = set(shapes)
        together = b"\n".join(distinct)
        present = [keyword for keyword in self._keywords if keyword in together]
        flagged = {shape for keyword in present for shape in distinct if keyword in shape}
        return list(map(flagged.__contains__, shapes))

    def shorten(self, line: str) -> str:
        """Return a long line without the stretches far from any keyword. Its start stays, for the prefixes."""
        if len(line) <= 4 * _PIECE:
            return line
        starts = range(0, len(line), _PIECE)
        flags = self.flag_lines(
            "\n".join(line[start : start + _PIECE + _LONGEST_KEYWORD] for start in starts)
        )
        kept = []
        for at, start in enumerate(starts):
            is_needed = at == 0 or any(flags[at - 1 : at + 2])
            kept.append(line[start : start + _PIECE] if is_needed else " ")
        return "".join(kept)
