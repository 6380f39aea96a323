import dataclasses
import re
import typing

from replay.jsonform import INTERNAL
from replay.results.diagnosis import Report
from tests.support import ROOT


def keys_of(hint):
    if not dataclasses.is_dataclass(hint):
        return {key for argument in typing.get_args(hint) for key in keys_of(argument)}
    hints = typing.get_type_hints(hint)
    shown = [field.name for field in dataclasses.fields(hint) if field.metadata != INTERNAL]
    return {*shown, *(key for name in shown for key in keys_of(hints[name]))}


def test_the_manual_names_every_key_of_the_json():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "report.md").read_text()))
    assert {"source_text", "xids"} <= keys_of(Report) and keys_of(Report) - named == set()
