"""The fixes that are printed for a LoRA job, written into its script as a user would, then trained,
saved, loaded.
"""

import copy
import runpy
import sys

import pytest
import torch
from peft import PeftModel
from transformers import LlamaForCausalLM

from tests.support import CRASHES

SCRIPT = (CRASHES / "lora-added-pad-token" / "train.py").read_text()
WRAPPING = "model = get_peft_model(model, LoraConfig("
NEW_ID = 48
IDS = torch.tensor([[1, NEW_ID, 2, 3, NEW_ID, 4]])


def variant(tied, adapts_the_table):
    """The script keeps its base as it was before the token was added, as a checkpoint on a hub
    would be.
    """
    source = SCRIPT.replace(
        "num_hidden_layers=1", f"num_hidden_layers=1, tie_word_embeddings={tied}"
    )
    source = source.replace(
        "tokenizer.add_special", 'model.save_pretrained("base")\ntokenizer.add_special'
    )
    return source.replace('"v_proj"', '"v_proj", "embed_tokens"') if adapts_the_table else source


def with_fix(source, code):
    before, _, options = code.partition("\nLoraConfig(..., ")
    options = options.removesuffix(")")
    return source.replace(WRAPPING, f"{before}\n{WRAPPING}{options and options + ', '}")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def run(source):
        (tmp_path / "train.py").write_text(source)
        return runpy.run_path(str(tmp_path / "train.py"))

    return run


def new_rows(model):
    merged = copy.deepcopy(model).merge_and_unload()
    return torch.stack(
        [merged.get_input_embeddings().weight[NEW_ID], merged.lm_head.weight[NEW_ID]]
    ).detach()


def logits(model, ids=IDS):
    return model.eval()(ids).logits


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("tied", "adapts_the_table"), [(False, False), (True, True)])
def test_after_the_resize_the_new_row_trains_and_the_adapter_loads(
    report_of, run, tied, adapts_the_table
):
    source = variant(tied, adapts_the_table)
    resize = report_of(lambda: run(source))["cause"]["remedies"][1]
    assert "resize_token_embeddings" in resize["code"] and "resized base" in resize["price"]
    model = run(with_fix(source, resize["code"]))["model"]

    before = new_rows(model)
    model.train()(
        IDS, labels=IDS
    ).loss.backward()  # padding is masked, so the script gives the new row no gradient
    torch.optim.SGD(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1.0
    ).step()
    assert (new_rows(model) != before).any(1).all()

    model.save_pretrained("adapter")
    with pytest.raises(RuntimeError, match="size mismatch"):
        PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained("base"), "adapter")
    base = LlamaForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(NEW_ID + 1)
    loaded = PeftModel.from_pretrained(base, "adapter")
    torch.testing.assert_close(logits(loaded), logits(model))

    loaded.merge_and_unload().save_pretrained("merged")
    torch.testing.assert_close(
        logits(LlamaForCausalLM.from_pretrained("merged")), logits(model), atol=1e-4, rtol=0
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_after_padding_with_an_existing_token_the_adapter_loads_on_the_base_as_it_is(
    report_of, run
):
    source = variant(tied=False, adapts_the_table=False)
    reuse = report_of(lambda: run(source))["cause"]["remedies"][0]
    model = run(with_fix(source, reuse["code"]))["model"]
    model.save_pretrained("adapter")
    loaded = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained("base"), "adapter")
    torch.testing.assert_close(logits(loaded, IDS % NEW_ID), logits(model, IDS % NEW_ID))
