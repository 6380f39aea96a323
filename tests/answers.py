"""Compare a report with the answer in a case.json.

A key that the answer has and this does not know is an error.
"""

import json
import re
from pathlib import Path

import pytest

_NOT_ABOUT_THE_REPORT = ("scan", "all_rows")


def _column(samples, key):
    return sorted({sample[key] for sample in samples} - {None})


def _observed(report):
    fault, samples = report["fault"], report["samples"]
    if report["verdict"] == "inconclusive" and report["suspects"]:
        fault, samples = report["suspects"][0], report["suspects"][0]["samples"]
    born = report["nan_origin"] or {"step": None, "module": None, "samples": []}
    return {
        **fault,
        "born_step": born["step"],
        "born_module": born["module"],
        "born_rows": _column(born["samples"], "dataset_index"),
        "verdict": report["verdict"],
        "source": fault["source"] and Path(fault["source"]).name,
        "cause": report["cause"] and report["cause"]["id"],
        "rows": _column(samples, "dataset_index"),
        "source_rows": _column(samples, "source_index"),
        "names": _column(samples, "name"),
    }


def _agrees(got, want):
    if isinstance(want, dict):
        return got in want["any_of"]
    return got == (pytest.approx(want, rel=1e-3) if isinstance(want, float) else want)


def _evidence_fits(got, needs_weights):
    """A fault that needs the weights cannot come from a replay. Any other inside a module must."""
    if needs_weights:
        return got["evidence"] != "replay"
    return got["evidence"] == "replay" or not got["module"] or got["verdict"] == "inconclusive"


def mismatches(report, expect):
    """By key, what the report has in place of the answer."""
    got, text, wrong = _observed(report), json.dumps(report, ensure_ascii=False), {}
    for key, want in {"verdict": "reproduced", **expect}.items():
        if key == "says":
            right, seen = re.search(want, text), None
        elif key == "never_says":
            seen = re.search(want, text)
            right = seen is None
        elif key == "needs_weights":
            seen = got["evidence"]
            right = _evidence_fits(got, want)
        elif key == "cause_says":
            seen = " ".join(report["cause"][part] for part in ("title", "summary", "why_now"))
            right = re.search(want, seen)
        elif key == "never_proves":
            seen = [
                f"{fix['text']} {fix['code']}"
                for fix in report["cause"]["remedies"]
                if fix["proof"] == "passed"
            ]
            right = not re.search(want, " ".join(seen))
        elif key == "first_fix":
            seen = report["cause"]["fixes"][0]
            right = re.search(want, seen)
        else:
            seen = None if key in _NOT_ABOUT_THE_REPORT else got[key]
            right = key in _NOT_ABOUT_THE_REPORT or _agrees(seen, want)
        if not right:
            wrong[key] = seen
    return wrong
