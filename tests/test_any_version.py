"""What must work on every supported stack. `make test-oldest` runs this file on the oldest one.

Nothing here imitates CUDA, which needs a recent torch: the job kills itself just before the faulty
op.
"""

from importlib import metadata

import pytest

from replay.torchapi import CAN_TAP
from tests.support import SAMPLE, capture, diagnose, picked, rows, run, script

TRAIN = """
    import os, signal, sys, torch
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    def die_before_the_fault(module, args):
        if module is model.model.embed_tokens and fatal and (args[0] == 49).any():
            os.kill(os.getpid(), signal.SIGKILL)

    fatal = sys.argv[1] != "none"
    torch.manual_seed(0)
    data = [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(49, (32, 8))]
    data[13]["input_ids"][0] = 49
    if fatal:
        data[13][sys.argv[1]][5] = 50
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))
    torch.nn.modules.module.register_module_forward_pre_hook(die_before_the_fault)
    args = TrainingArguments("out", per_device_train_batch_size=2, gradient_accumulation_steps=2,
                             num_train_epochs=1, report_to="none", disable_tqdm=True)
    print("loss", Trainer(model, args, train_dataset=data).train().training_loss.hex())
"""
OWN_CLASS = """
    import os, signal, torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(9, 4)
            self.register_buffer("angles", torch.ones(6, 4))

        def forward(self, ids):
            return self.embed(ids) * self.angles[torch.arange(ids.shape[1])]

    model = Net()

    @torch.nn.modules.module.register_module_forward_pre_hook
    def die_before_the_fault(module, args):
        if module is model.embed and args[0].shape[1] > 6:
            os.kill(os.getpid(), signal.SIGKILL)

    pad = torch.nn.utils.rnn.pad_sequence
    data = [torch.arange(1, 9 if n == 5 else 3 + n % 3) for n in range(8)]
    for ids in torch.utils.data.DataLoader(data, 4, num_workers=1, collate_fn=lambda rows: pad(rows, True)):
        model(ids).sum().backward()
"""


@pytest.mark.parametrize(
    ("field", "op", "key"), [("input_ids", "embedding", "other"), ("labels", "nll_loss", None)]
)
def test_a_llama_under_trainer(tmp_path, field, op, key):
    done = capture(["python", script(tmp_path, TRAIN), field], tmp_path)
    assert done.returncode == -9, done.stderr
    assert ("torch 2.4 or newer" in done.stderr) != CAN_TAP
    report = diagnose(
        tmp_path, env=key and {"REPLAY_KEY_FILE": key}
    )  # without the key, it is rebuilt from its config
    assert picked(report["fault"], "op value bound") == (op, 50, 50), report["summary"]
    assert rows(report) == [13] and "passed" in [
        remedy["proof"] for remedy in report["cause"]["remedies"]
    ]


def test_the_loss_is_unchanged(tmp_path):
    command = ["python", script(tmp_path, TRAIN), "none"]
    bare, wrapped = run(command, tmp_path), capture(command, tmp_path)
    assert (
        bare.stdout.splitlines()[-1] == wrapped.stdout.splitlines()[-1] and "loss 0x" in bare.stdout
    )


def test_the_users_own_class(tmp_path):
    assert capture(["python", script(tmp_path, OWN_CLASS)], tmp_path).returncode == -9
    report = diagnose(tmp_path)
    assert (report["fault"]["op"], report["cause"]["id"], rows(report)) == (
        "index",
        "sequence-too-long",
        [5],
    )


def test_a_model_that_makes_a_large_tensor(tmp_path):
    lookup = "return self.embed(ids)"
    source = OWN_CLASS.replace(lookup, f"torch.ones(2048, 2048); {lookup}")
    assert capture(["python", script(tmp_path, source)], tmp_path).returncode == -9
    report = diagnose(tmp_path)
    assert (report["verdict"], rows(report)) == ("reproduced", [5]), report["summary"]


def test_the_sample_capture_opens(tmp_path):
    report = diagnose(tmp_path, SAMPLE)
    assert len(report["batches"]) == 14
    if metadata.version("transformers").startswith("4.") and report["verdict"] == "inconclusive":
        # A release that old may build other modules from the stored config.
        assert "input_ids reaches 49152" in report["suspects"][0]["why"]
    else:
        assert (report["verdict"], report["fault"]["value"], rows(report)) == (
            "reproduced",
            49152,
            [11],
        )
