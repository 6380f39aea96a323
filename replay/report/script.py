"""A standalone script that hits the same op. Of the user's data it has only the first offender."""

from __future__ import annotations

import ast

from ..cuda.table import example_of
from ..errors import ReplayError
from ..jsonform import spelled
from ..results.finding import Finding


def standalone_script(finding: Finding | None) -> str:
    """Return the script. Only numbers reach it, so a capture cannot put code into it."""
    if finding is None:
        raise ReplayError(
            "no fault was reproduced, so there is nothing to export. "
            "The report says what was checked."
        )
    example = example_of(finding)
    if example is None:
        raise ReplayError(
            f"there is no script for {finding.op}. Attach the output of `replay diagnose "
            "--json` instead."
        )
    names = {node.id for node in ast.walk(ast.parse(example)) if isinstance(node, ast.Name)}
    lines = [
        f'"""Triggers the device-side assert in {finding.op}. On a CPU, '
        'most ops raise an ordinary error instead."""',
        "",
        "import torch",
    ]
    if "F" in names:
        lines.append("import torch.nn.functional as F")
    lines += [
        "",
        'device = "cuda" if torch.cuda.is_available() else "cpu"',
        f"value = {_literal(finding.value)}",
    ]
    if finding.bound is not None:
        lines.append(f"bound = {int(finding.bound)}")
    if "ignore_index" in names:
        lines.append(f"ignore_index = {int(finding.ignore or 0)}")
    if "operand" in names:
        lines += _operand(finding)
    lines += ["", example, 'if device == "cuda":', "    torch.cuda.synchronize()", ""]
    return "\n".join(lines)


def _literal(number: float) -> str:
    written = spelled(number)
    return f"float({written!r})" if isinstance(written, str) else repr(written)


def _operand(finding: Finding) -> list[str]:
    """Return the lines that make an operand of the fault's shape, with its first offender."""
    fill = "0.5, dtype=torch.float"
    if finding.kind == "index":
        fill = "0, dtype=torch.long"
    elif finding.dtype == "float64":  # float32 could round the offender into range
        fill = "0.5, dtype=torch.double"
    return [
        f"position = {tuple(finding.position)}",
        f"operand = torch.full({tuple(finding.shape)}, {fill}, device=device)",
        "operand[position] = value",
    ]
