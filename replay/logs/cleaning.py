"""Restore a log to the text that the job printed.

On its way here a log may have been coloured, escaped, pasted into a web page, numbered by
`grep -n`, or saved with its newest line first. Each is undone on blocks of whole lines, so that
memory stays bounded.
"""

from __future__ import annotations

import itertools
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from .source import label_in
from .statements import last_break

LONGEST_LINE = 1 << 18
_BREAK_WINDOW = 4096


# The escape character itself is often spelled out, replaced or lost when a log is copied.
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|[()][A-Z0-9])"
)
_SPELLED_COLOUR = re.compile(
    r"(?:\^\[|\\x1b|\\u001b|\\033|#033|[\ufffd\u241b\u2190])?\[\d{1,3}(?:;\d{1,3}){0,12}m"
)
_COLOUR_ENDING = re.compile(r"\[(?:0|39|00)m")
# Not every backslash-n: Windows paths hold "\native", and an assert's condition may end in one.
_SPELLED_NEWLINE = re.compile(
    r"\\n(?=[ \[/']|\"(?!`? failed)|\.\./|\\n|Traceback|CUDA |[\w.]{0,100}(?:Error|Exception)\b)"
)
# Copied from an editor or a hosted notebook, paths and line numbers become Markdown links.
_LINK = re.compile(
    r"\[([^\[\]\n]{1,400})\]\([a-z][\w+.-]{1,40}:(?:[^()\s]|\([^()\s]{0,100}\)){0,2000}\)"
)
_HTML_TAG = re.compile(r"</?(?:a|b|code|div|font|pre|span)(?: [^<>\n]{0,2000})?>")
_HTML_BREAK = re.compile(r"<br ?/?>")
_CURLY_FILE = re.compile(r"File [\u201c\u201d]([^\u201c\u201d\n]{1,400})[\u201c\u201d]")
_RAY_REPEAT = re.compile(r" \[repeated \d{1,9}x across cluster\]")
_REPLACEMENTS = {
    "\x00": "",  # PowerShell's >> appends UTF-16 to a file of any encoding
    "\r\n": "\n",
    "\r": "\n",
    "\ufeff": "",
    "\u200b": "",
    "\xa0": " ",
    "\t": "    ",
    "\x85": "\n",
    "\u2028": "\n",
}
# As syslog and CloudWatch spell control characters.
_OCTAL = {"#015": "\n", "#012": "\n", "#011": " "}
_ENTITIES = {
    "&lt;": "<",
    "&gt;": ">",
    "&quot;": '"',
    "&#34;": '"',
    "&#39;": "'",
    "&#x27;": "'",
    "&amp;": "&",
}


# grep writes ":" after a line that matches, and "-" after one of its context.
_NAMED = re.compile(
    r"^(?P<file>[^\s:]{1,300}?\.(?:log|out|err|txt)(?:\.\d{1,3})?)(?P<mark>[:-])(?:\d{1,10}(?P=mark))?",
    re.MULTILINE,
)
_PREFIXES = (
    re.compile(r"^(?P<file>)(?P<line>\d{1,10})[:-]", re.MULTILINE),
    re.compile(r"^(?P<file>) {0,6}(?P<line>\d{1,10})\t", re.MULTILINE),
    _NAMED,
    re.compile(r"^(?P<file>[^\s:]{1,300}?)(?P<mark>[:-])(?P<line>\d{1,10})(?P=mark)", re.MULTILINE),
)
_GROUP_SEPARATOR = re.compile(r"^--\n", re.MULTILINE)
_TASK_LABEL = re.compile(r" {1,4}\d{1,6}: ")
_EXAMINED_LINES = 200

_EXAMINED_CHARACTERS = 1 << 24  # newest first, the crash is near the top
_HELD_BYTES = 1 << 20
_MOST_HEADINGS = 64
_NEARBY_CHARACTERS = 4096
_HEADING = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(r'File \\?"|File \S{1,400}:\d|Cell In|(?:\.py|>)(?::\d{1,7})? in ')
_LEADING_TIME = re.compile(r"^\[?(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]{0,10})", re.MULTILINE)


def read_blocks(chunks: Iterable[str]) -> Iterator[str]:
    """Yield text that ends at a line's end, or between two statements of a very long line."""
    unfinished = ""
    for chunk in chunks:
        text = unfinished + chunk
        end = resume = text.rfind("\n") + 1
        if len(text) - end > LONGEST_LINE:
            end = resume = last_break(text, len(text) - _BREAK_WINDOW)
            if not end:  # overlap, so that no phrase is cut in two
                end = len(text)
                resume = end - _BREAK_WINDOW
        unfinished = text[resume:]
        if end:
            yield text[:end]
    if unfinished:
        yield unfinished


def clean(text: str) -> str:
    """Return the text as the job printed it, as far as that can be told.

    Each `if` only saves time.
    """
    if "\\" in text and "\\n" in text:
        text = _SPELLED_NEWLINE.sub("\n", text).replace('\\"', '"')
    if "#" in text:
        text = _replace(text, _OCTAL)
    text = _replace(text, _REPLACEMENTS)
    if "\x1b" in text:
        text = _ESCAPE_SEQUENCE.sub("", text)
    if _COLOUR_ENDING.search(text):
        text = _SPELLED_COLOUR.sub("", text)
    if "](" in text:
        text = _LINK.sub(r"\1", text)
    if "</" in text or "<br" in text:
        text = _HTML_TAG.sub("", _HTML_BREAK.sub("\n", text))
    if "&" in text:
        text = _replace(text, _ENTITIES)
    if "\u201d" in text:
        text = _CURLY_FILE.sub(r'File "\1"', text)
    if "across cluster" in text:
        text = _RAY_REPEAT.sub("", text)
    return text


def _replace(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def without_numbers(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the text without what `grep -n`, `grep -H` and `cat -n` put before its lines.

    A file's name stays, as a prefix that says who printed the line.
    """
    rest = iter(chunks)
    head = next(rest, "")
    text = itertools.chain([head], rest)
    pattern = _prefix_of(head)
    if pattern is None:
        yield from text
        return
    for block in read_blocks(text):
        yield pattern.sub(_owner_prefix, _GROUP_SEPARATOR.sub("", block))


def _prefix_of(head: str) -> re.Pattern[str] | None:
    """Return the pattern that the log's lines are numbered in, if any.

    Not all need be: a pasted command may come first, and a redrawn progress bar has no number.
    """
    examined = head.split("\n", _EXAMINED_LINES)[:_EXAMINED_LINES]
    lines = [line for line in examined if line.strip("- ")]
    for pattern in _PREFIXES:
        if not any(map(pattern.match, lines[:2])):
            continue
        found = list(filter(None, map(pattern.match, lines)))
        is_common = len(found) >= max(2, len(lines) / 4)
        if is_common and (pattern is _NAMED or _count_up(found)):
            return pattern
    return None


def _count_up(found: list[re.Match[str]]) -> bool:
    """Whether these are line numbers.

    Times, Slurm's task labels and the places of assert lines look alike, but repeat, or have a
    space after.
    """
    rests = [match.string[match.end() :] for match in found]
    if all(rest.startswith(" ") and not _TASK_LABEL.match(rest) for rest in rests):
        return False
    steps = [
        int(later["line"]) > int(earlier["line"])
        for earlier, later in itertools.pairwise(found)
        if earlier["file"] == later["file"]
    ]
    return bool(steps) and sum(steps) >= 0.9 * len(steps)


def _owner_prefix(match: re.Match[str]) -> str:
    if not match["file"]:
        return ""
    label = label_in(Path(match["file"]))
    name = re.sub(r"\W", "-", match["file"][-100:], flags=re.ASCII)
    return f"[pod/{name}] " if label is None else f"[rank={label}] "


def oldest_first(blocks: Iterable[str]) -> Iterator[str]:
    """Yield blocks of whole lines, turned round if the log has its newest line first.

    Log viewers and `journalctl -r` save it so, with times that may be coarse, in any format, or
    absent. A traceback shows the order for itself: its heading comes right before its first frame.
    Where there is none, times at the start of the lines decide.
    """
    rest = iter(blocks)
    held: list[bytes] = []
    is_newest_first = _examine(rest, held)
    examined = (zlib.decompress(packed).decode(errors="surrogatepass") for packed in held)
    whole = itertools.chain(examined, rest)
    if not is_newest_first:
        yield from whole
        return
    for block in last_block_first(whole):
        yield "\n".join(reversed(block.removesuffix("\n").split("\n"))) + "\n"


def _examine(blocks: Iterator[str], held: list[bytes]) -> bool:
    """Read up to the first traceback, and return whether the newest line is first.

    What was read goes to ``held``, compressed: thousands of assert lines may come before.
    """
    size = 0
    times: list[str] = []
    for block in blocks:
        held.append(zlib.compress(block.encode(errors="surrogatepass"), 1))
        size += len(block)
        if "Traceback" in block:
            text = clean(block)
            headings = itertools.islice(_HEADING.finditer(text), _MOST_HEADINGS)
            if votes := sum(_vote(text, heading.start()) for heading in headings):
                return votes < 0
        times = times or _LEADING_TIME.findall(block[:_NEARBY_CHARACTERS])
        if size > _EXAMINED_CHARACTERS or sum(map(len, held)) > _HELD_BYTES:
            break
    return len(set(times)) > 1 and times == sorted(times, reverse=True)


def last_block_first(blocks: Iterable[str]) -> Iterator[str]:
    """Yield the blocks in reverse. Those of a large log wait on disk."""
    with tempfile.SpooledTemporaryFile(_HELD_BYTES) as spool:
        sizes = [spool.write(block.encode(errors="surrogatepass")) for block in blocks]
        start = sum(sizes)
        for size in reversed(sizes):
            start -= size
            spool.seek(start)
            yield spool.read(size).decode(errors="surrogatepass")


def _vote(text: str, heading: int) -> int:
    """Return 1 if the nearest frame follows a heading, -1 if it is right above it, and else 0."""
    above = text[max(heading - _NEARBY_CHARACTERS, 0) : heading].split("\n")[-2::-1]
    below = text[heading : heading + _NEARBY_CHARACTERS].split("\n")
    if _FRAME.search(below[0]):  # the traceback is on one line
        return 1
    up = _lines_to_a_frame(above)
    down = _lines_to_a_frame(below[1:])
    if up is not None and up <= 2 and (down is None or up < down):
        return -1
    return 0 if down in (None, up) else 1


def _lines_to_a_frame(lines: list[str]) -> int | None:
    filled = (line for line in lines if line.strip())
    return next((number for number, line in enumerate(filled, 1) if _FRAME.search(line)), None)
