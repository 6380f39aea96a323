"""Tell a sample's own file or id from its content, which must not end up in a name.

A name is a string. An id is a plain `str`, and a file's name has a subclass that says so.
"""

from __future__ import annotations

import functools
import pathlib
import re
from collections.abc import Iterable
from typing import Any

from ..peek import is_a

_LONGEST = 512
_MOST_FIELDS = 32
_MOST_PARTS = 6
_SUFFIX = re.compile(
    r"jpe?g|png|bmp|gif|tiff?|webp|p[bgp]m|dcm|nii|nrrd|mha"
    r"|wav|flac|mp[34]|ogg|opus|m4a|avi|mkv|mov|webm"
    r"|np[yz]|pth?|pkl|pickle|h5|hdf5|mat|bin|safetensors|ply|pcd|off|obj"
    r"|txt|json|xml|csv|parquet|gz",
    re.IGNORECASE,
)
# Not every "_id": a user_id or a category_id is shared by many samples.
_ID_FIELD = re.compile(
    r"_?((sample|example|image|img|doc|document|file|utt|utterance)_?)?(id|uid|uuid|guid)s?"
)
_FILE_FIELD = re.compile(
    r"(\w+_)?(file|file_?name|file_?path|fname|path)s?|image|img|audio|video|mask"
)
_TARGET_WORD = re.compile(
    r"(?<![a-z])(mask|label|lbl|target|ann|anno|annotation|seg|segmentation|gt)s?(?![a-z])"
)


class FileName(str):
    """The name of a sample's own file."""


class TargetFileName(FileName):
    """That of a mask or a label file. An index that asserts is in there, not in the image."""


_PREFERENCE = (str, FileName, TargetFileName)


def naming_fields(fields: Iterable[object]) -> list[str]:
    """Return the columns or keys that, by their names, may hold a sample's file or id."""
    texts = [field for field in fields if type(field) is str]
    return [text for text in texts if _is_id_field(text) or _FILE_FIELD.fullmatch(text.lower())]


def name_of(value: Any, field: str) -> str | None:
    """Return the name in ``value``: one sample's entry in the list, column or key ``field``."""
    if type(value) is dict:
        keys = naming_fields(list(value)[:_MOST_FIELDS])
        return best_name(name_of(value[key], key) for key in keys)
    if type(value) in (tuple, list):
        if len(value) > _MOST_PARTS:  # the sample's own numbers or words
            return None
        return best_name(name_of(part, "") for part in value if type(part) is not list)
    if issubclass(type(value), pathlib.PurePath):
        return _file_name(str(value), field)
    if type(value) is str or is_a(value, "numpy", "str_"):
        if len(value) > _LONGEST or "\n" in value:
            return None
        stem, _, suffix = value.rpartition(".")
        is_prose = stem.count(" ") > 3 and "/" not in stem
        if stem and _SUFFIX.fullmatch(suffix) and not is_prose:
            return _file_name(str(value), field)
    elif type(value) is not int:
        return None
    return str(value) if _is_id_field(field) else None


@functools.lru_cache(maxsize=256)
def _is_id_field(field: str) -> bool:
    return bool(_ID_FIELD.fullmatch(field.lower()))


def _file_name(path: str, field: str) -> FileName:
    # The last two parts only: a whole dataset may lie in a folder that is called "segmentation".
    words = " ".join([field, *path.rsplit("/", 2)[-2:]])
    return TargetFileName(path) if _TARGET_WORD.search(words.lower()) else FileName(path)


def best_name(names: Iterable[str | None]) -> str | None:
    """Return a target's file before another file, and a file before an id."""
    found = [name for name in names if name is not None]
    return max(found, key=lambda name: _PREFERENCE.index(type(name)), default=None)
