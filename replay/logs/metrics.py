"""Find the metrics that a log shows as NaN when its job crashes."""

from __future__ import annotations

import re

_NAN = re.compile(r"nan|NaN")
# 'loss': nan, loss=nan, loss: tensor(nan, ...), train/loss nan
_NAME_BEFORE = re.compile(
    r"(?<![\w/.-])(?P<name>[A-Za-z][\w/.-]{0,60})(?P<separator>['\"]? ?[:=] *['\"]?| +(?:is )?)(?:tensor\(\[?)?-?$"
)
_USUAL_METRIC = re.compile(r"loss|norm|ppl|perplexity|reward|entropy", re.IGNORECASE)
_SETTING = re.compile(
    r"missing|fill|default|value|best|error|exception|warning|^na_", re.IGNORECASE
)
_CRASH = re.compile(r"\] Assertion |CUDA error: ")
_NUMBER_AFTER = re.compile(r"['\"]? ?[:= ] *['\"]?(?:tensor\(\[?)?-?\.?\d")
_LOOKED_BACK = 90
_MOST_NAMES = 8
_MOST_IN_A_BLOCK = 64


class NanMetrics:
    """The names whose last value before the crash is NaN. One that recovers, as under a loss scaler, is dropped."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._has_crashed = False

    def read(self, block: str) -> None:
        if self._has_crashed:
            return
        if ("Assertion" in block or "CUDA error" in block) and (crash := _CRASH.search(block)):
            block = block[: crash.start()]
            self._has_crashed = True
        last_nan: dict[str, int] = {}
        if "nan" in block or "NaN" in block:
            for nan in list(_NAN.finditer(block))[-_MOST_IN_A_BLOCK:]:
                if name := _name_of(block, nan):
                    last_nan[name] = nan.end()
        names = dict.fromkeys([*self.names, *last_nan])
        self.names = [name for name in names if not _recovers(name, block, last_nan.get(name, 0))][
            :_MOST_NAMES
        ]

    def end_file(self) -> None:
        """Metrics are often in stdout, and the crash in stderr."""
        self._has_crashed = False


def _name_of(block: str, nan: re.Match[str]) -> str | None:
    if block[nan.end() : nan.end() + 1].isalnum() or block.startswith("_", nan.end()):
        return None
    found = _NAME_BEFORE.search(
        block[max(nan.start() - _LOOKED_BACK, 0) : nan.start()].rpartition("\n")[2]
    )
    if found is None or _SETTING.search(found["name"]):
        return None
    is_assigned = ":" in found["separator"] or "=" in found["separator"]
    return found["name"] if is_assigned or _USUAL_METRIC.search(found["name"]) else None


def _recovers(name: str, block: str, start: int) -> bool:
    later = re.compile(rf"{re.escape(name)}(?<![\w/.-]{re.escape(name)}){_NUMBER_AFTER.pattern}")
    return later.search(block, start) is not None
