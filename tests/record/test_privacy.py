import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import replay
from tests.models import Custom, llama, token_rows
from tests.support import capture, diagnose, script

TRAIN = """
    import argparse, os, sys, torch
    from torch import nn

    parser = argparse.ArgumentParser()
    parser.add_argument("--hf-token"), parser.add_argument("--note"), parser.add_argument("--api_key")
    args = parser.parse_args()
    args.shift, args.owner = 1, "PLANTED-unused-setting"
    UNRELATED, CORPUS = "PLANTED-global", ["PLANTED-document"] * 5
    SETTINGS = {"scale": 1, "password": "PLANTED-in-a-dict"}

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.examples, self.motto = nn.Embedding(5, 2), CORPUS, "PLANTED-in-init"

        def upload(self):
            return UNRELATED, CORPUS, "PLANTED-in-a-method"

        def forward(self, ids):
            return self.embed(ids * SETTINGS["scale"] + args.shift + len(os.environ) * 0)

    print("logging in with", args.hf_token, os.environ["WANDB_API_KEY"], file=sys.stderr)
    Net()(torch.tensor([4]))
"""


def test_no_planted_secret_reaches_the_capture_which_is_its_owners_alone(tmp_path):
    flags = [
        "--hf-token",
        "PLANTED-flag",
        "--api_key=PLANTED-equals",
        "--note",
        "https://me:PLANTED-url@example.com/x",
    ]
    environment = {"WANDB_API_KEY": "PLANTED-environment", "PLAIN": "PLANTED-variable"}
    done = capture(["python", script(tmp_path, TRAIN), *flags], tmp_path, env=environment)
    assert "PLANTED-flag PLANTED-environment" in done.stderr
    paths = [tmp_path / "crash_dir", *(tmp_path / "crash_dir").rglob("*")]
    leaks = [
        data[at : at + 24]
        for p in paths
        if p.is_file() and (at := (data := p.read_bytes()).find(b"PLANTED")) >= 0
    ]
    assert leaks == []
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    assert diagnose(tmp_path)["fault"]["value"] == 5


def test_sharing_follows_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        with replay.capture(tmp_path / "shared", keep=True, share=True):
            torch.nn.Linear(1, 1)(torch.ones(1))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o750, 0o640}


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


class Text(str):
    pass


HOLDERS = {
    "itself": lambda value: value,
    "the environment": lambda value: dict(os.environ),
    "its items": lambda value: sorted(os.environ.items()),
    "a longer string": lambda value: f"db.example.invalid/{value}/runs",
    "a key": lambda value: {value: 1},
    "bytes": lambda value: bytearray(value.encode()),
    "a subclass": Text,
    "a path": lambda value: Path("runs", value),
    "an array": lambda value: np.array([value]),
    "a closure": lambda value: lambda: value,
    "a default": lambda value: lambda held=value: held,
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("value", ["MADEup7xQ2", "quokka-lantern-fjord"])
def test_a_model_keeps_no_variable_whatever_its_name(monkeypatch, report_of, folder, holder, value):
    monkeypatch.setenv("THING", value)
    model = Custom(lambda self, ids: self.table(ids * bool(self.held is not None)))
    model.held = HOLDERS[holder](value)
    assert report_of(lambda: model(torch.tensor([4])))["verdict"] == "reproduced"
    stored = stored_bytes(folder)
    assert value.encode() not in stored and value.encode("utf-32-le") not in stored


@pytest.mark.parametrize("holder", ["itself", "a key", "a path"])
def test_a_variable_that_was_part_of_a_path_is_no_word_of_the_code(
    monkeypatch, report_of, folder, holder
):
    value = sys.intern("-".join(["wombat", "kettle", holder.split()[-1]]))  # as pathlib does
    monkeypatch.setenv("THING", value)
    model = Custom(lambda self, ids: self.table(ids * bool(self.held is not None)))
    model.held = HOLDERS[holder](value)
    assert report_of(lambda: model(torch.tensor([4])))["verdict"] == "reproduced"
    assert value.encode() not in stored_bytes(folder)


def test_a_model_keeps_no_secret_that_it_names(report_of, folder):
    def body(self, ids):
        options = dict(self.options, password="PLANTED-literal")
        return self.table(ids * options["scale"])

    model = Custom(body)
    model.options = {
        "scale": 1,
        "api_key": b"PLANTED-bytes",
        "url": "https://example.invalid/?sig=PLANTED",
    }
    assert report_of(lambda: model(torch.tensor([4])))["verdict"] == "reproduced"
    assert b"PLANTED" not in stored_bytes(folder)


@pytest.mark.parametrize(
    ("value", "test"),
    [
        ("baseline_v2", lambda mode: mode == "baseline_v2"),
        ("ViT-B16x-pool", lambda mode: mode in ("ViT-B16x-pool", "other")),
        ("mean-pooling-v2", lambda mode: mode.startswith("mean")),
        ("quokka-lantern", lambda mode: mode and "ours" not in mode and mode != "other"),
        ("4,8,16,32,64", lambda mode: int(mode.split(",")[1]) == 8),
        ("training", lambda mode: len(mode) == 8),
        ("batchmean", lambda mode: F.kl_div(torch.ones(1), torch.ones(1), reduction=mode) < 0),
    ],
)
def test_a_setting_from_the_environment_still_steers_the_replay(
    monkeypatch, report_of, value, test
):
    monkeypatch.setenv("THING", value)
    model = Custom(lambda self, ids: self.table(ids if test(self.mode) else ids + 4))
    model.mode = os.environ["THING"]
    report = report_of(lambda: model(torch.tensor([3])))
    assert report["verdict"] == "not-reproduced", report["summary"]


def test_a_job_that_is_named_after_its_script_keeps_that_files_name(tmp_path):
    source = """
        import torch
        class Net(torch.nn.Embedding):
            def forward(self, ids):
                return super().forward(ids)
        Net(3, 1)(torch.tensor([7]))
    """
    capture(
        ["python", script(tmp_path, source, "nightly-tuning.py")],
        tmp_path,
        env={"JOB_NAME": "nightly-tuning"},
    )
    assert diagnose(tmp_path)["fault"]["source"] == "nightly-tuning.py:5"


def test_a_config_keeps_no_variable(monkeypatch, report_of, folder):
    monkeypatch.setenv("THING", "PLANTED-variable")
    model = llama(mirrors=[os.environ["THING"]])
    assert report_of(lambda: model(token_rows(bad=[1])))["verdict"] == "reproduced"
    assert b"PLANTED" not in stored_bytes(folder)


def test_a_call_keeps_no_secret_in_its_inputs_or_its_state(monkeypatch, report_of, folder):
    monkeypatch.setenv("THING", "PLANTED-variable")
    model = Custom(lambda self, batch: self.table(batch["ids"] * bool(self.held)))
    model.held = "nothing yet"

    def job():
        model({"ids": torch.tensor([3]), "url": "https://example.invalid/1.png?sig=PLANTED"})
        model.held = f"db/{os.environ['THING']}"
        model({"ids": torch.tensor([4]), "api_key": "PLANTED-input"})

    assert report_of(job)["verdict"] == "reproduced"
    assert b"PLANTED" not in stored_bytes(folder)
