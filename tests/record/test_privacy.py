import stat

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
    flags = ["--hf-token", "PLANTED-flag", "--api_key=PLANTED-equals", "--note", "https://me:PLANTED-url@example.com/x"]
    environment = {"WANDB_API_KEY": "PLANTED-environment", "PLAIN": "PLANTED-variable"}
    done = capture(["python", script(tmp_path, TRAIN), *flags], tmp_path, env=environment)
    assert "PLANTED-flag PLANTED-environment" in done.stderr
    paths = [tmp_path / "crash_dir", *(tmp_path / "crash_dir").rglob("*")]
    leaks = [
        data[at : at + 24] for p in paths if p.is_file() and (at := (data := p.read_bytes()).find(b"PLANTED")) >= 0
    ]
    assert leaks == []
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
    assert diagnose(tmp_path)["fault"]["value"] == 5


def test_sharing_follows_the_umask(tmp_path):
    import os

    import torch

    import replay

    before = os.umask(0o027)
    try:
        with replay.capture(tmp_path / "shared", keep=True, share=True):
            torch.nn.Linear(1, 1)(torch.ones(1))
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o750, 0o640}
