"""Small things done to text: making it safe to show, and counting in words."""

import re

_CONTROLS = re.compile(
    "[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_NOT_LETTERS = re.compile(r"[\W_]+")
OPENING_LETTERS = 24  # so many of a sample's text are checksummed, to recognise its tokens by


def letters_of(text: str) -> str:
    """Return the letters and digits in lower case, which is what survives any tokenizer."""
    return _NOT_LETTERS.sub("", text.lower())


def printable(text: object) -> str:
    """Return one line, with control characters spelled out so that they drive no terminal."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], str(text))


def counted(number: int, noun: str, plural: str = "") -> str:
    """Return ``1 row`` or ``2 rows``."""
    if number != 1:
        noun = plural or f"{noun}s"
    return f"{number} {noun}"


def enumerated(words: "list[str]", conjunction: str = "and") -> str:
    """Return the words as in "a, b and c"."""
    return f" {conjunction} ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def number_ranges(numbers: "list[int]") -> str:
    """``[0, 1, 2, 5]`` reads ``0-2, 5``."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def as_argument(path: object) -> str:
    """Return a path as a command takes it: with a dash first, it would be read as an option."""
    text = str(path)
    return f"./{text}" if text.startswith("-") else text


def error_line(error: BaseException) -> str:
    """Return an exception's type, and the first line of its message."""
    return f"{type(error).__name__}: {error}".splitlines()[0]
