import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from replay import ReplayError
from tests.models import Custom, Lookup, llama, token_rows
from tests.support import diagnose, picked, rows


def test_the_first_non_finite_module_is_named_from_a_sharded_checkpoint(
    record, investigate, tmp_path
):
    model = llama().half().eval()
    with torch.no_grad():
        model.model.layers[1].mlp.gate_proj.weight.mul_(3e4)
        model.model.layers[1].mlp.up_proj.weight.mul_(3e4)
    model.save_pretrained(tmp_path / "weights", max_shard_size="2KB")
    record(lambda: model.generate(token_rows()[:2], do_sample=True, max_new_tokens=2))
    report = investigate(weights=tmp_path / "weights").report()
    assert report["weights"]["finite"] and "float16" in report["cause"]["summary"]
    assert picked(report["weights"]["checkpoint"], "same first_non_finite") == (
        True,
        "model.layers.1.mlp.down_proj",
    )


@pytest.mark.parametrize(("bias", "verdict"), [(0.0, "not-reproduced"), (1.0, "reproduced")])
def test_only_the_weights_of_the_crash_settle_routing(record, investigate, tmp_path, bias, verdict):
    model = Custom(lambda self, x: self.table.weight[:3][self.router(x).argmax(-1)])
    with torch.no_grad():
        model.router.weight.zero_()[3, 0] = bias
        model.router.bias.copy_(torch.tensor([0.5, 0, 0, 0]))
    features = torch.zeros(12, 6).index_fill(0, torch.tensor([10]), 1.0)
    record(lambda: [model(x) for x in DataLoader(features, batch_size=4)])
    assert investigate().report()["verdict"] == "inconclusive"

    save_file(model.state_dict(), tmp_path / "same.safetensors")
    report = investigate(weights=tmp_path / "same.safetensors").report()
    assert (report["verdict"], rows(report)) == (verdict, [10][: int(bias)])
    save_file(
        {name: value + 0.01 for name, value in model.state_dict().items()},
        tmp_path / "older.safetensors",
    )
    report = investigate(weights=tmp_path / "older.safetensors").report()
    assert (report["verdict"], report["weights"]["checkpoint"]["same"]) == ("inconclusive", False)


def test_bad_checkpoints_are_named(record, investigate, tmp_path):
    record(lambda: llama()(token_rows()))
    (tmp_path / "cut.safetensors").write_bytes(b"nonsense")
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    (tmp_path / "empty").mkdir()
    problems = {
        "nowhere": "does not exist",
        "cut.safetensors": "cannot read",
        "other.safetensors": "none of",
        "empty": "holds no",
    }
    for name, problem in problems.items():
        with pytest.raises(ReplayError, match=problem):
            investigate(weights=tmp_path / name).report()


def test_a_replay_runs_on_converted_weights(record, investigate, tmp_path):
    """Only the last expert layer overflows, so the stacked experts must have arrived where they
    belong.
    """
    model = llama("MixtralForCausalLM", num_key_value_heads=2, num_local_experts=4).half().eval()
    with torch.no_grad():
        model.model.layers[1].mlp.experts.gate_up_proj.mul_(3e4)
    model.save_pretrained(tmp_path / "weights")
    record(lambda: model(token_rows()[:2]))
    checkpoint = investigate(weights=tmp_path / "weights").report()["weights"]["checkpoint"]
    assert picked(checkpoint, "same missing first_non_finite") == (
        True,
        [],
        "model.layers.1.mlp.experts",
    )


@pytest.mark.slow
def test_trust_reaches_the_checkpoint(record, investigate, tmp_path):
    model = Lookup()
    torch.save(model, tmp_path / "whole.pt")
    record(lambda: model(token_rows()))
    with pytest.raises(ReplayError, match=r"pickled module.*--trust"):
        investigate(weights=tmp_path / "whole.pt").report()
    report = diagnose(tmp_path, "--weights", "whole.pt", "--trust")
    assert picked(report["weights"]["checkpoint"], "same missing") == (True, [])
