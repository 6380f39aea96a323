"""What each library calls the options that a fix sets."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Literal

from .libraries import package_of

# The number of classes, where a model is built.
_CLASS_COUNTS = {
    "fastai": "n_out",
    "ultralytics": "nc",
    "segmentation_models_pytorch": "classes",
    "timm": "num_classes",
    "torchvision": "num_classes",
}
# These call the tokenizer themselves, with a length that the model holds.
_LENGTH_LIMITS = {"sentence_transformers": "model.max_seq_length"}

FlagPurpose = Literal["length", "target-length", "new-tokens", "pad-token", "classes"]
# What commands call each setting, the likeliest first. Dashes count as underscores.
_FLAGS: dict[FlagPurpose, str] = {
    "length": "max_seq_length max_seq_len max_source_length max_length block_size cutoff_len "
    "model_max_length seq_len",
    "target-length": "max_target_length max_label_length",
    "new-tokens": "max_new_tokens max_completion_length",
    "pad-token": "pad_token",
    "classes": "num_classes num_labels n_classes",
}
_MOST_FLAGS = 2000
_PLAIN_FLAG = re.compile(r"--[A-Za-z][\w-]{0,60}")


def flag_for(purpose: FlagPurpose, flags: Iterable[str]) -> str | None:
    """Return the one of a command's flags that sets this."""
    plain = sorted(filter(_PLAIN_FLAG.fullmatch, flags))
    spelled = {flag.removeprefix("--").replace("-", "_"): flag for flag in plain}
    return next((spelled[name] for name in _FLAGS[purpose].split() if name in spelled), None)


def flags_on_stack(frame: FrameType | None) -> list[str]:
    """Return the long options of the parsers that the running functions hold."""
    flags: dict[str, None] = {}
    while frame is not None:
        # Reading a frame's variables keeps them alive for longer, so other frames are left alone.
        if any("parse" in name.lower() for name in frame.f_code.co_names):
            for value in list(frame.f_locals.values()):
                if issubclass(type(value), argparse.ArgumentParser):
                    flags.update(dict.fromkeys(_flags_of(value)))
        frame = frame.f_back
    return list(flags)[:_MOST_FLAGS]


def _flags_of(parser: argparse.ArgumentParser) -> list[str]:
    flags: list[str] = []
    for action in parser._actions:
        flags += filter(_PLAIN_FLAG.fullmatch, action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                if name in sys.orig_argv:
                    flags += _flags_of(command)
    return flags


def class_count_argument(root_class: str, all_classes: Iterable[str]) -> str | None:
    """Return the argument that sets a library's number of classes. Classes are `module:name`.

    That is None where the model is the user's own, whatever parts it borrows.
    """
    package = package_of(root_class)
    if package == "torch" and "fastai" in map(package_of, all_classes):
        package = "fastai"  # whose models are plain Sequentials
    return _CLASS_COUNTS.get(package)


def length_limit_setting(all_classes: Iterable[str]) -> str | None:
    """Return the setting that limits lengths, or None where the user's code calls the tokenizer."""
    return next(filter(None, (_LENGTH_LIMITS.get(package_of(name)) for name in all_classes)), None)
