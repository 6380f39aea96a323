"""Each fix that a report marks `passed` is written into its job's script, which must then train to
its end.
"""

import importlib.util
import json
import re

import pytest

from tests.support import CRASHES, SILENT_DEATH, capture, copy_case, run


def number(fix):
    """The first number in a fix's code or, without code, the limit in its text."""
    return re.search(
        r"(?<![\w.])\d+" if fix["code"] else r"(?<= at )\d+", fix["code"] or fix["text"]
    )[0]


def resized(*places):
    """Put the fix's size at the `{}` of each place, where the script has its old size."""

    def apply(source, fix, bound):
        assert len(fix["code"].splitlines()) in (1, len(places))
        for place in places:
            source = replaced(source, place.format(bound), place.format(number(fix)))
        return source

    return apply


def rewritten(old, new):
    """``new`` may use the fix's `{code}` and its `{number}`."""

    def apply(source, fix, bound):
        return replaced(
            source, old, new.format(code=fix["code"], number="{number}" in new and number(fix))
        )

    return apply


def replaced(source, old, new):
    assert source.count(old) == 1, old
    return source.replace(old, new)


# By case, and by a pattern of the fix: how a user would write it into the script.
EDITS = {
    "fix-forgets-head": {
        "Embedding": resized('"--embedding-only" in sys.argv else {}, 8)', "nn.Linear(8, {})"),
    },
    "source-vocab-fix": {"Embedding": resized("self.scores = nn.Embedding({}, 8)")},
    "extra-class-of-many": {"out_features": resized("nn.Linear(6, {})")},
    "long-spectrogram": {
        "Keep `mel": rewritten("model(mel.to(device))", "model(mel[:, :{number}].to(device))"),
    },
    "auraflow-tall-bucket": {
        "Keep `hidden_states": rewritten(
            'batch["latents"].to', 'batch["latents"][:, :, :{number}].to'
        ),
    },
    "segments-by-another-name": {
        "Embedding": resized("nn.Embedding({}, 8)"),
        "return_token_type_ids": rewritten("part.to(device)", "torch.zeros_like(part).to(device)"),
    },
    "dropped-two-classes": {"Embedding": resized("3 if FIXED else {}")},
    "ragged-lists": {"Embedding": resized("nn.Embedding({}, 8)")},
    "guidance-null-class": {"Embedding": resized("11 if args.fixed else {}")},
    "fm-field-offsets": {"Embedding": rewritten("int(sizes.sum())", "{number}")},
    "one-based-labels-workers": {
        "labels - 1": rewritten(
            "        optimizer.zero_grad()", "        {code}\n        optimizer.zero_grad()"
        ),
        "out_features": rewritten("len(SPECIES)", "{number}"),
    },
    "grpo-names-reward-model": {
        "max_length": rewritten(
            "args = GRPOConfig(",
            "judge.register_forward_pre_hook(\n"
            "    lambda _, a, k: (a, {{key: value[:, :{number}] for key, value in k.items()}}), "
            "with_kwargs=True\n"
            ")\nargs = GRPOConfig(",
        ),
    },
}
EVERY_RUN = ("fix-forgets-head", "source-vocab-fix", "long-spectrogram")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in EVERY_RUN else pytest.mark.slow) for n in EDITS]
)
def test_each_proved_fix_trains_to_the_end(name, tmp_path, investigate):
    needs = json.loads((CRASHES / name / "case.json").read_text()).get("needs", ())
    if not all(map(importlib.util.find_spec, needs)):
        pytest.skip(f"needs {', '.join(needs)}")
    case, command = copy_case(name, tmp_path)
    environment = SILENT_DEATH | case.get("env", {})
    assert capture(command, tmp_path, env=environment).returncode != 0
    report = investigate().report()
    proved = [fix for fix in report["cause"]["remedies"] if fix["proof"] == "passed"]
    assert len(proved) == len(EDITS[name])

    source = (tmp_path / "train.py").read_text()
    for fix in proved:
        (edit,) = (
            edit
            for pattern, edit in EDITS[name].items()
            if pattern in f"{fix['text']} {fix['code']}"
        )
        (tmp_path / "train.py").write_text(edit(source, fix, report["fault"]["bound"]))
        fixed = run(command, tmp_path, environment)
        assert fixed.returncode == 0, fixed.stderr
