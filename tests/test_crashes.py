"""Whole jobs that die as they would on CUDA, through `replay capture` and `replay diagnose`."""

import importlib.util
import json
import os
import re
import subprocess

import pytest

from tests.answers import mismatches
from tests.support import CRASHES, ROOT, SILENT_DEATH, capture, copy_case, diagnose, picked, run

CASES = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(CRASHES.glob("*/case.json"))
}
# `make test-wheel` runs one share of the others. tests/golden diagnoses stored captures of many of
# them.
EVERY_RUN = (
    *("llama-pad-token-deepspeed", "bert-long-text-eval", "lightning-void-pixels"),
    *(
        "ddp-rotary-cache",
        "gnn-batched-edges",
        "bce-unbounded-output",
        "moe-skip-route",
        "fsdp-cast-timestep",
    ),
    *(
        "autocast-off-block",
        "mask-files",
        "memmap-minus-one",
        "masks-512-loss-inside",
        "float-masks-3d",
    ),
    *("getitems-whole-batch", "edge-type-keys", "nan-without-an-assert", "tabnet-nan-guarded"),
)
KILLED_EVERY_RUN = (
    "bce-unbounded-output",
    "gnn-batched-edges",
    "ddp-rotary-cache",
    "half-precision-sampling",
)
SHARES = 8


def share_of_the_commit():
    """From 1 to SHARES. It follows from the commit's hash, so every checkout of one commit runs the
    same cases.
    """
    try:
        commit = subprocess.check_output(
            ["git", "rev-parse", "HEAD"], cwd=ROOT, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.CalledProcessError):
        return 1
    return int(commit, 16) % SHARES + 1


SHARE = os.environ.get("REPLAY_TEST_SHARE") or str(share_of_the_commit())
if SHARE not in ("all", "none", *map(str, range(1, SHARES + 1))):
    raise ValueError(f"SHARE is {SHARE!r}, and must be all, none or a number from 1 to {SHARES}")


def chosen(names, quick):
    """The ``quick`` cases always run.

    The others are slow, and are dealt into the shares in turn.
    """
    cases = [pytest.param(name) for name in names if name in quick]
    for place, name in enumerate(name for name in names if name not in quick):
        marks = [pytest.mark.slow]
        if SHARE in ("all", str(place % SHARES + 1)):
            marks.append(pytest.mark.wheel)
        cases.append(pytest.param(name, marks=marks))
    return cases


def arguments(code):
    return re.fullmatch(r"[\w.]+\(\.\.\., (.*)\)", code)[1]


# Where each script takes the first fix's code: the text to replace, and what to put there.
FIRST_FIXES = {
    "llama-pad-token-deepspeed": (
        'tokenizer.add_special_tokens({"pad_token": "<|pad|>"})',
        lambda code: code,
    ),
    "added-tokens-deepspeed-launcher": (
        "rng = random.Random(8)",
        lambda code: f"{code}\nrng = random.Random(8)",
    ),
    "bart-generate-positions": (
        "**decoding)",
        lambda code: f"**dict(decoding, {arguments(code)}))",
    ),
    "bert-long-text-eval": ('truncation="--fixed" in sys.argv', arguments),
    "roberta-position-offset": ("truncation=True, max_length=max_length", arguments),
    "ner-label-count": ("num_labels=num_labels", lambda code: code),
    "mask-files": ("return (mask > 0)", lambda code: f"{code}\n        return (mask > 0)"),
}


def prepare(name, folder, **options):
    if absent := [
        module for module in CASES[name].get("needs", ()) if not importlib.util.find_spec(module)
    ]:
        pytest.skip(f"needs {', '.join(absent)}")
    return copy_case(name, folder, **options)


@pytest.mark.parametrize("name", chosen(CASES, EVERY_RUN))
def test_the_case_gets_its_known_answer_and_the_first_fix_works(name, tmp_path, investigate):
    work = tmp_path / "work"
    case, command = prepare(name, work)
    done = capture(
        command, work, *case.get("capture_args", ()), env=SILENT_DEATH | case.get("env", {})
    )
    assert (done.returncode == 0) == case.get("succeeds", False)
    moved = (work / "crash_dir").rename(tmp_path / "moved")

    report = investigate(moved).report()
    assert mismatches(report, case["expect"]) == {}
    if scan := case["expect"].get("scan"):
        found = json.loads(run(["replay", "scan", moved, *scan["args"], "--json"], work).stdout)
        assert [sample[scan["key"]] for sample in found["samples"]] == scan["want"]

    if name in FIRST_FIXES:
        old, new = FIRST_FIXES[name]
        text = (work / "train.py").read_text()
        assert text.count(old) == 1
        again = tmp_path / "again"
        copy_case(name, again)
        (again / "train.py").write_text(
            text.replace(old, new(report["cause"]["remedies"][0]["code"]))
        )
        fixed = run(command, again)
        assert fixed.returncode == 0, fixed.stderr


def test_routing_without_the_guard_is_the_suspect(tmp_path):
    capture(copy_case("moe-skip-route", tmp_path)[1], tmp_path, env=SILENT_DEATH)
    report = diagnose(tmp_path)
    assert report["verdict"] == "inconclusive"
    assert picked(report["suspects"][0], "op module source") == ("scatter", "moe", "train.py:25")
    assert "--guard" in report["not_checked"][0]["remedy"]


FIXABLE = [name for name in CASES if "--fixed" in (CRASHES / name / "train.py").read_text()]
# What a replay cannot know even of the fixed script: thread-local state, a sharded table, or what
# the weights choose.
UNDECIDED = (
    "server-draft-rope-cache",
    "vocab-parallel-labels",
    "tabnet-nan-guarded",
    "tabnet-nan-sparsemax",
)
UNDECIDED += (
    "keras-embedding",
)  # killed this early, its ring still holds the symbolic calls that built the model
UNDECIDED += (
    "hf-detr-category",
)  # SciPy matches boxes to queries by the weights, and its result indexes both


@pytest.mark.parametrize("name", chosen(FIXABLE, KILLED_EVERY_RUN))
def test_a_fixed_script_that_is_killed_is_never_reproduced(name, tmp_path, investigate):
    command = prepare(name, tmp_path, runner=CRASHES / "killed.py")[1]
    capture([*command, "--fixed"], tmp_path, "--keep")
    report = investigate().report()
    assert report["verdict"] == ("inconclusive" if name in UNDECIDED else "not-reproduced"), report[
        "summary"
    ]


def test_an_assert_ends_the_log_with_the_diagnosis(tmp_path):
    done = run(["replay", "capture", *copy_case("gnn-batched-edges", tmp_path)[1]], tmp_path)
    assert done.returncode == -6
    ending = " ".join(done.stderr.partition("REPRODUCED on CPU")[2].split())
    assert "dataset row 19" in ending
    assert "agrees with the replay" in ending
    assert "REPRODUCED" not in done.stdout
