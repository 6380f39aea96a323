"""Whole jobs that die as they would on CUDA, through `replay capture` and `replay diagnose`."""

import re
from pathlib import Path

import pytest

from tests.support import CRASHES, SILENT_DEATH, capture, copy_case, diagnose, picked, rows, run

CASES = sorted(path.parent.name for path in CRASHES.glob("*/case.json"))
FIXABLE = [name for name in CASES if "--fixed" in (CRASHES / name / "train.py").read_text()]


def arguments(code):
    return re.fullmatch(r"[\w.]+\(\.\.\., (.*)\)", code)[1]


# Where each script takes the first fix's code: the text to replace, and what to put there.
FIRST_FIXES = {
    "llama-pad-token-deepspeed": ('tokenizer.add_special_tokens({"pad_token": "<|pad|>"})', lambda code: code),
    "added-tokens-deepspeed-launcher": ("rng = random.Random(8)", lambda code: f"{code}\nrng = random.Random(8)"),
    "bart-generate-positions": ("**decoding)", lambda code: f"**dict(decoding, {arguments(code)}))"),
    "bert-long-text-eval": ('truncation="--fixed" in sys.argv', arguments),
    "roberta-position-offset": ("truncation=True, max_length=max_length", arguments),
    "ner-label-count": ("num_labels=num_labels", lambda code: code),
}


def agrees(got, want):
    if isinstance(want, dict):
        return got in want["any_of"]
    return got == (pytest.approx(want, rel=1e-3) if isinstance(want, float) else want)


@pytest.mark.parametrize("name", CASES)
def test_the_case_gets_its_known_answer_and_the_first_fix_works(name, tmp_path):
    work = tmp_path / "work"
    case, command = copy_case(name, work)
    assert capture(command, work, *case.get("capture_args", ()), env=SILENT_DEATH | case.get("env", {})).returncode
    (work / "crash_dir").rename(tmp_path / "moved")

    report = diagnose(tmp_path, "moved")
    source = report["fault"]["source"]
    got = report["fault"] | {"verdict": report["verdict"], "rows": sorted(rows(report))}
    got |= {"cause": (report["cause"] or {}).get("id"), "source": source and Path(source).name}
    wanted = {"verdict": "reproduced", **case["expect"]}
    assert {key: got[key] for key, want in wanted.items() if key in got and not agrees(got[key], want)} == {}
    assert report["not_checked"] == []

    if name in FIRST_FIXES:
        old, new = FIRST_FIXES[name]
        text = (work / "train.py").read_text()
        assert text.count(old) == 1
        (work / "train.py").write_text(text.replace(old, new(report["cause"]["remedies"][0]["code"])))
        fixed = run(command, work)
        assert fixed.returncode == 0, fixed.stderr


def test_routing_without_the_guard_is_the_suspect(tmp_path):
    capture(copy_case("moe-skip-route", tmp_path)[1], tmp_path, env=SILENT_DEATH)
    report = diagnose(tmp_path)
    assert report["verdict"] == "inconclusive"
    assert picked(report["suspects"][0], "op module source") == ("scatter", "moe", "train.py:25")
    assert "--guard" in report["not_checked"][0]["remedy"]


QUICK = ("bce-unbounded-output", "gnn-batched-edges", "ddp-rotary-cache", "half-precision-sampling")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in FIXABLE])
def test_a_fixed_script_that_is_killed_is_never_reproduced(name, tmp_path):
    command = copy_case(name, tmp_path, runner=CRASHES / "killed.py")[1]
    assert capture([*command, "--fixed"], tmp_path).returncode
    assert picked(diagnose(tmp_path), "verdict ended") == ("not-reproduced", "signal")


def test_an_assert_ends_the_log_with_the_diagnosis(tmp_path):
    done = run(["replay", "capture", *copy_case("gnn-batched-edges", tmp_path)[1]], tmp_path)
    assert done.returncode == -6
    ending = " ".join(done.stderr.partition("REPRODUCED on CPU")[2].split())
    assert "dataset row 19" in ending
    assert "agrees with the replay" in ending
    assert "REPRODUCED" not in done.stdout
