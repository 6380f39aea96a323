"""How an index was made, what is new in its batch, and what a proof covers."""

import argparse

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from replay.report.page import whole_page
from replay.report.terminal import plain_text
from tests.models import Lookup, llama, token_rows
from tests.support import picked, rows


class Grid(nn.Module):
    """It centres the patches on a grid of 4 by 4 positions."""

    def __init__(self):
        super().__init__()
        self.patch, self.side = 2, 4
        self.positions = nn.Parameter(torch.zeros(16, 3))

    def cells(self, height):
        count = height // self.patch
        first = self.side // 2 - count // 2
        return torch.arange(first, first + count) * self.side

    def forward(self, images):
        unrelated = torch.arange(7) + 1
        height = images.shape[2]
        return self.positions[self.cells(height)].sum() + unrelated.sum()


def on_heights(*heights):
    model = Grid()
    return lambda: [model(torch.ones(2, 1, height, 4)) for height in heights]


def lines_of(report, part):
    return {
        line["text"]: line["values"]
        for line in report["cause"]["derivation"]
        if line["part"] == part
    }


def passed(report):
    return [
        fix["code"] or fix["text"]
        for fix in report["cause"]["remedies"]
        if fix["proof"] == "passed"
    ]


def test_the_lines_lead_from_the_op_back_to_the_input(report_of):
    report = report_of(on_heights(8, 4, 14))
    assert lines_of(report, "index") == {
        "return torch.arange(first, first + count) * self.side": {
            "first": "-1",
            "count": "7",
            "self.side": "4",
        },
        "first = self.side // 2 - count // 2": {"self.side": "4", "count": "7"},
        "count = height // self.patch": {"height": "14", "self.patch": "2"},
        "height = images.shape[2]": {"images": "1, shape [2, 1, 14, 4]"},
    }
    assert "`positions`, which has 16 places" in report["cause"]["summary"]
    for view in (plain_text(report.value), whole_page(report.value)):
        assert "count = height // self.patch" in view


@pytest.mark.parametrize("heights", [(8, 4, 14), (14,)])
def test_the_limit_is_found_with_or_without_clean_batches(report_of, heights):
    report = report_of(on_heights(*heights))
    assert "`images.size(2)` is 14" in report["cause"]["summary"]
    assert "passes up to 9." in report["cause"]["summary"]
    assert passed(report) == [
        "Keep `images.size(2)` at 9 at most: resize, crop or split what is larger"
    ]


def test_a_bad_value_in_a_long_batch_is_not_blamed_on_the_length(report_of):
    class Widths(Lookup):
        def forward(self, spans):
            return self.embed(spans[:, 1:] - spans[:, :-1])

    short, long = torch.arange(4)[None] * 20, torch.tensor([[0, 1, 2, 3, 4, 59]])
    model = Widths()
    report = report_of(lambda: [model(spans) for spans in (short, short, long)])
    assert report["fault"]["value"] == 55 and "size(1)" not in report["cause"]["summary"]
    assert passed(report) == []


def test_two_sizes_that_were_always_equal(report_of):
    class Unpadder(Lookup):
        def forward(self, ids, mask):
            return self.embed(ids).flatten(0, 1)[mask.flatten().nonzero()[:, 0]]

    model = Unpadder()
    sizes = ((5, 5), (7, 7), (5, 6))
    report = report_of(
        lambda: [model(torch.ones(2, n).long(), torch.ones(2, m).long()) for n, m in sizes]
    )
    assert "`mask.size(1)` is 6, but `ids.size(1)` is 5" in report["cause"]["summary"]


@pytest.mark.parametrize("convert", [np.array, lambda ids: ids.tolist()])
def test_arrays_and_lists_are_inputs(report_of, convert):
    class Converter(Lookup):
        def forward(self, baskets):
            return self.embed(torch.tensor(baskets))

    report = report_of(lambda: Converter()(convert(token_rows(bad=[1])[:3].numpy())))
    assert report["fault"]["input"] == "baskets[1, 2]" and passed(report)


def test_the_loops_own_lines_are_noted_at_the_fault(report_of):
    table, model = torch.ones(10), Lookup()

    def draw(count):
        return torch.arange(count) * 5

    def job():
        model(token_rows()[:1])
        shift = 0
        steps = draw(3) + shift
        shift = 7
        print(shift, table.take(steps))

    report = report_of(job)
    assert lines_of(report, "op") == {
        "print(shift, table.take(steps))": {
            "shift": "7",
            "table": "shape [10]",
            "steps": "0..10, shape [3]",
        }
    }
    lines = lines_of(report, "index")
    assert lines["steps = draw(3) + shift"] == {}  # `shift` has changed since
    assert "return torch.arange(count) * 5" in lines and "shift = 7" not in lines


def test_an_assignment_that_a_branch_may_have_replaced_is_not_shown(report_of):
    table, model = torch.ones(10), Lookup()

    def job():
        model(token_rows()[:1])
        steps = torch.tensor([1])
        if table.numel():
            steps = torch.tensor([10])
        table.take(steps)

    assert lines_of(report_of(job), "index") == {}


def test_a_fix_fits_the_largest_value_of_every_failing_batch(report_of):
    model = Lookup()

    def job():
        for value in (50, 53):
            with pytest.raises(IndexError):
                model(token_rows(bad=[0], value=value)[:2])
            model(token_rows()[:2]).sum().backward()

    assert passed(report_of(job)) == ["torch.nn.Embedding(54, ...)"]


def test_a_fix_that_breaks_a_clean_batch_is_not_proved(report_of):
    labels = torch.tensor([0, -100, 1, 2, 1, 255, 2, 0])
    model, loader = Lookup(), DataLoader(TensorDataset(token_rows()[:8], labels), 4)
    report = report_of(lambda: [F.cross_entropy(model(x)[:, 0], y) for x, y in loader])
    proofs = {fix["code"]: fix["proof"] for fix in report["cause"]["remedies"]}
    assert proofs["cross_entropy(..., ignore_index=255)"] == "failed"


def test_a_table_is_not_grown_for_a_far_id(report_of):
    report = report_of(lambda: Lookup()(token_rows(bad=[0], value=900_000)[:2]))
    assert "900001" not in str(report["cause"]["fixes"])


def test_a_size_written_out_in_the_loop_does_not_follow_the_model(report_of):
    model, loader = (
        nn.Linear(4, 3),
        DataLoader(TensorDataset(torch.ones(8, 4), torch.tensor([0, 1, 2, 0, 1, 3, 2, 0])), 4),
    )
    report = report_of(
        lambda: [model(x) * torch.zeros(4, 3).scatter_(1, y[:, None], 1) for x, y in loader]
    )
    assert report["cause"]["id"] == "label-outside-classes" and passed(report) == []


def test_a_job_without_a_loss_has_no_labels(report_of):
    class Conditioned(Lookup):
        def forward(self, y):
            return self.embed(y)

    model = Conditioned(3).eval()
    report = report_of(torch.no_grad()(lambda: model(torch.tensor([0, 3]))))
    assert (
        report["cause"]["id"] == "index-outside-range" and "label" not in report["cause"]["summary"]
    )


def test_the_failing_one_of_two_models_is_named(report_of):
    policy, judge = llama(), Lookup(40)
    report = report_of(
        lambda: [(policy(ids), judge(ids)) for ids in DataLoader(token_rows()[:4], 4)]
    )
    assert report["fault"]["model"] == "Lookup"
    assert report["cause"]["summary"].startswith(
        "The fault is in Lookup, and not in LlamaForCausalLM."
    )


def test_a_token_that_another_model_generated_is_no_samples(report_of):
    policy, judge = llama().eval(), Lookup(20)

    def job():
        for prompts in DataLoader(token_rows()[:4] % 20, 4):
            judge(policy.generate(prompts, max_new_tokens=6, do_sample=False, pad_token_id=0))

    report = report_of(job)
    assert rows(report) == [] and report["scan_command"] is None
    assert "that LlamaForCausalLM generated" in report["cause"]["summary"]


def test_rows_of_large_fields_are_found_through_any_collator(report_of):
    scans = [{"image": torch.rand(1, 40, 40), "label": torch.zeros(40, 40)} for _ in range(8)]
    scans[6]["label"][3, 3] = 3

    def collate(samples):
        return {
            key: torch.stack([sample[key] for sample in reversed(samples)]) for key in samples[0]
        }

    model, loader = nn.Conv2d(1, 3, 1), DataLoader(scans, 4, collate_fn=collate)
    report = report_of(
        lambda: [F.cross_entropy(model(b["image"]), b["label"].long()) for b in loader]
    )
    assert rows(report) == [6]


def test_the_fix_is_the_commands_own_flag(report_of):
    model = llama("GPT2Model", max_position_embeddings=5)

    def main():
        parser = argparse.ArgumentParser()
        parser.add_argument("--max-seq-length", type=int)
        model(token_rows()[:2, : parser.parse_args([]).max_seq_length])

    assert picked(report_of(main)["cause"]["remedies"][0], "code proof") == (
        "--max-seq-length 5",
        "passed",
    )
