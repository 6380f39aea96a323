"""Preflight, diagnose, check and scan give one answer on one case."""

import runpy

import numpy as np
import pytest
import torch

import replay
from tests.preflight.preflighting import preflight, rows
from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, SILENT_DEATH, capture, picked, script

JOB = """
    import numpy, torch

    class Tagger(torch.nn.Module):
        def __init__(self, words=50):
            super().__init__()
            self.words, self.head = torch.nn.Embedding(words, 8), torch.nn.Linear(8, 3)

        def forward(self, ids):
            return self.head(self.words(ids).mean(1))

    def loader():
        return torch.utils.data.DataLoader(torch.from_numpy(numpy.load("ids.npy")), 4)

    if __name__ == "__main__":
        model = Tagger().cuda()
        for ids in loader():
            loss = model(ids.cuda()).sum()
            loss.backward()
            loss.item()
"""


@pytest.mark.gpu
def test_all_four_agree(tmp_path, monkeypatch):
    ids = np.ones((80, 5), np.int64)
    ids[[29, 70], 2] = 53
    np.save(tmp_path / "ids.npy", ids)
    command = ["python", *DEVICE_RUNNER, script(tmp_path, JOB)]
    foreseen = preflight(command, tmp_path, env=DEVICE_ENVIRONMENT)
    assert capture(command, tmp_path, env=DEVICE_ENVIRONMENT | SILENT_DEATH).returncode
    monkeypatch.chdir(tmp_path)
    job = runpy.run_path("train.py")
    crash = replay.load("crash_dir")
    diagnosed, first = crash.diagnose().to_dict(), foreseen["first"]

    where = "step module op value bound"
    assert (
        picked(first["fault"], where)
        == picked(diagnosed["fault"], where)
        == (7, "words", "embedding", 53, 50)
    )
    assert first["cause"]["id"] == diagnosed["cause"]["id"]
    assert [
        [sample["dataset_index"] for sample in report["samples"]] for report in (first, diagnosed)
    ] == [[29], [29]]
    assert rows(foreseen) == list(crash.scan(job["loader"]()).dataset_index) == [29, 70]
    assert list(crash.scan("ids.npy").dataset_index) == [29, 70]
    for words, passes in ((53, False), (54, True)):
        with torch.device("meta"):
            model = job["Tagger"](words)
        assert crash.check(model=model).passed is passes
        assert (replay.preflight(model, job["loader"]()).verdict == "clean") is passes
