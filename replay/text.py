"""Small things done to text: making it safe to show, and counting in words."""

import re

_CONTROLS = re.compile(
    "[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_NOT_LETTERS = re.compile(r"[\W_]+")
OPENING_LETTERS = 24  # so many of a sample's text are checksummed, to recognise its tokens by


def letters_of(text: str) -> str:
    """The letters and digits in lower case, which is what survives any tokenizer."""
    return _NOT_LETTERS.sub("", text.lower())


def printable(text: object) -> str:
    """One line, with control characters spelled out so that they cannot drive a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], str(text))


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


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
    """A path as a command takes it: one that starts with a dash would be read as an option."""
    text = str(path)
    return f"./{text}" if text.startswith("-") else text
