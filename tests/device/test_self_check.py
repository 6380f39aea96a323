"""`not-reproduced` is earned: faults that a replay cannot know of leave it inconclusive, at the op
that differs.
"""

import pytest

from tests.support import DEVICE_ENVIRONMENT, SILENT_DEATH, picked

pytestmark = pytest.mark.gpu
# In each, the table gets an id 1 too high, by a way that the capture does not hold.
HIDDEN = {
    "patched function": "plain = F.embedding; F.embedding = lambda ids, *rest: plain(ids + 1, *rest)",
    "global hook": """
        shift = lambda module, args: (args[0] + 1,) if isinstance(module, nn.Embedding) else None
        nn.modules.module.register_module_forward_pre_hook(shift)""",
    "environment": """
        os.environ["FIRST_ID"], plain = "1", Net.forward
        Net.forward = lambda self, ids: plain(self, ids + int(os.environ.get("FIRST_ID", 0)))""",
    "hidden state": """
        import logging
        logging.first_id, plain = 1, Net.forward
        Net.forward = lambda self, ids: plain(self, ids + getattr(logging, "first_id", 0))""",
}


def job(hidden, bad_row):
    lines = [line.strip() for line in hidden.splitlines()]
    return "\n".join([*lines, "ids %= 49", f"ids[{bad_row}, 2] = 49", "train(Net().cuda())"])


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_change_of_values(on_device, investigate, name):
    assert on_device(job(HIDDEN[name], bad_row=13), env=SILENT_DEATH).returncode
    report = investigate().report()
    assert report["verdict"] == "inconclusive"
    assert "embedding in embed got" in report["summary"] and "in the job, and" in report["summary"]


def test_an_op_that_only_the_job_runs(on_device, investigate):
    hidden = (
        "plain = F.dropout; F.dropout = lambda x, *rest: "
        "plain(x, *rest)[torch.arange(len(x)).cuda()]"
    )
    on_device(job(hidden, bad_row=13))
    assert "the job ran index at train.py" in investigate().report()["summary"]


def test_the_same_ops_in_another_order_agree(on_device, investigate):
    source = """
os.environ["ORDER"], plain = "-1", Net.forward
def forward(self, ids):
    for width in (1, 2, 3)[:: int(os.environ.get("ORDER", 1))]:  # as a set's order differs between processes
        ids[:, torch.arange(width).cuda()], ids[:, torch.tensor([width]).cuda()]
    return plain(self, ids)
Net.forward = forward
train(Net().cuda())
os.kill(os.getpid(), signal.SIGKILL)"""
    on_device(source, env=DEVICE_ENVIRONMENT)
    report = investigate().report()
    assert (report["verdict"], report["self_check"]["differed"]) == ("not-reproduced", 0)


def test_a_hidden_fault_in_the_very_first_call(on_device, investigate):
    assert on_device(job(HIDDEN["patched function"], bad_row=0), env=SILENT_DEATH).returncode
    assert investigate().report()["verdict"] == "inconclusive"


def test_a_replay_that_fails_where_the_job_did_not_proves_nothing(on_device, investigate):
    hidden = "plain = F.embedding; F.embedding = lambda ids, *rest: plain(ids % 50, *rest)"
    assert on_device(f"{hidden}\nids[13, 2] = 50\ntrain(Net().cuda())").returncode == 0
    report = investigate().report()
    assert report["verdict"] == "inconclusive" and "fails in replay, but" in report["summary"]


def test_a_healthy_job_is_cleared_and_says_on_what_evidence(on_device, investigate):
    on_device("train(Net().cuda()); os.kill(os.getpid(), signal.SIGKILL)", env=DEVICE_ENVIRONMENT)
    report = investigate().report()
    assert report["verdict"] == "not-reproduced"
    assert picked(report["self_check"], "agreed agreed_in_values differed") == (6, 6, 0)
