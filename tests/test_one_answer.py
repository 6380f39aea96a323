"""preflight, diagnose, check and scan give one answer on one job, as commands on the device."""

import json

import pytest
import torch

import replay
from tests.support import (
    DEVICE_ENVIRONMENT,
    DEVICE_RUNNER,
    capture,
    diagnose,
    picked,
    rows,
    run,
    script,
)

pytestmark = [pytest.mark.gpu, pytest.mark.wheel, pytest.mark.slow]
TRAIN = """
    import json, sys, torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self, words):
            super().__init__()
            self.embed = nn.Embedding(words, 4)

        def forward(self, input_ids):
            return self.embed(input_ids).sum()

    data = [{"input_ids": torch.tensor(json.loads(line)["input_ids"])} for line in open("data.jsonl")]
    model = Net(int(sys.argv[1])).cuda()
    for batch in torch.utils.data.DataLoader(data, 4):
        model(batch["input_ids"].cuda()).backward()
    torch.cuda.synchronize()
"""
BAD_IDS = {141: 50, 187: 57}  # by row, and far past the batches that a preflight runs for real


def test_one_fault_from_before_the_crash_to_after_the_fix(tmp_path, folder):
    lines = [json.dumps({"input_ids": [1, row % 50, BAD_IDS.get(row, 2)]}) for row in range(200)]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    job = ["python", *DEVICE_RUNNER, script(tmp_path, TRAIN)]

    def preflight(words):
        return json.loads(
            run(["replay", "preflight", "--json", *job, words], tmp_path, DEVICE_ENVIRONMENT).stdout
        )

    foreseen = preflight(50)
    assert (foreseen["verdict"], rows(foreseen)) == ("will-assert", list(BAD_IDS)), foreseen[
        "summary"
    ]

    assert capture([*job, 50], tmp_path, env=DEVICE_ENVIRONMENT).returncode
    diagnosed = diagnose(tmp_path)
    for report in (foreseen["first"], diagnosed):
        fault = picked(report["fault"], "step module op value bound position")
        assert (fault, rows(report)) == ((35, "embed", "embedding", 50, 50, [1, 2]), [141])
    assert foreseen["first"]["cause"]["id"] == diagnosed["cause"]["id"]

    scanned = json.loads(run(["replay", "scan", "--json", folder, "data.jsonl"], tmp_path).stdout)
    assert (rows(scanned), scanned["largest"]) == (list(BAD_IDS), 57)

    crash = replay.load(folder)
    assert picked(crash.check().fault, "module op value bound") == ("embed", "embedding", 50, 50)
    assert crash.check(batch={"input_ids": torch.ones(4, 3, dtype=torch.long)}).passed
    assert preflight(58)["verdict"] == "clean"
