"""Write the table of rules into docs/rules.md."""

from __future__ import annotations

import re
from pathlib import Path

from replay.cuda.table import RULES

PAGE = Path(__file__).resolve().parent.parent / "docs" / "rules.md"
_HEADER = "| Op | Valid | Source | Compiled |\n"
_WHEN_COMPILED = {"same": "", "wraps": "Wraps", "unchecked": "Unchecked"}


def updated(page: str) -> str:
    rows = [_HEADER, "|---|---|---|---|\n"]
    for rule in RULES.values():
        files = ", ".join(f"`{file}`" for file in rule.source.split())
        compiled = _WHEN_COMPILED[rule.compiled]
        if rule.compiled_wraps_before:
            compiled = "Wraps before torch {}.{}".format(*rule.compiled_wraps_before)
        rows.append(f"| `{rule.op}` | {rule.valid} | {files} | {compiled} |\n")
    return re.sub(rf"{re.escape(_HEADER)}(\|.*\n)*", lambda _: "".join(rows), page)


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
