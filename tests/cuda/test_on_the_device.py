"""Rules that the CPU's kernels do not show, from the job to the verdict."""

import pytest
import torch
from torch import nn

from tests.models import llama, token_rows
from tests.support import DEVICE_ENVIRONMENT, DEVICE_RUNNER, capture, picked, rows, script

NO_BOXES = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader

    class Matcher(nn.Module):
        def __init__(self):
            super().__init__()
            self.score = nn.Linear(4, 1)

        def forward(self, boxes, matched):
            return self.score(boxes.index_select(0, matched)).sum()

    images = [(torch.rand(0 if row == 5 else 3, 4), torch.zeros(6, dtype=torch.long)) for row in range(8)]
    model = Matcher().cuda()
    for boxes, matched in DataLoader(images, 1):
        print(model(boxes[0].cuda(), matched[0].cuda()).item())
"""


@pytest.mark.gpu
def test_an_image_without_boxes(tmp_path, investigate):
    done = capture(
        ["python", *DEVICE_RUNNER, script(tmp_path, NO_BOXES)], tmp_path, env=DEVICE_ENVIRONMENT
    )
    report = investigate().report()
    assert done.returncode and picked(report, "verdict ended") == ("reproduced", "assert")
    assert picked(report["fault"], "op value bound") == ("index_select", 0, 0)
    assert "empty" in report["cause"]["summary"] and rows(report) == [5]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.Parameter(torch.ones(4, 16, 16))

    def forward(self, tokens, ends=None):
        chosen, order = self.router(tokens).argmax(-1).sort()
        if ends is None:
            ends = torch.histc(chosen.float(), 4, 0, 3).cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(tokens[order], self.experts, ends)


TOKENS = torch.ones(8, 16, dtype=torch.bfloat16)


def test_offsets_that_count_a_routers_choices_are_cleared_without_weights(report_of):
    assert report_of(lambda: Experts().bfloat16()(TOKENS))["verdict"] == "not-reproduced"


def test_a_mixture_of_experts_from_transformers_is_cleared(report_of):
    model = llama("MixtralForCausalLM", num_local_experts=4, num_key_value_heads=2).bfloat16()
    model.set_experts_implementation("grouped_mm")
    report = report_of(torch.no_grad()(lambda: model(token_rows()[:2])))
    assert report["verdict"] == "not-reproduced" and "_grouped_mm" in {
        op["op"] for op in report["checked"]
    }


def test_sizes_given_in_place_of_offsets(report_of):
    report = report_of(
        lambda: Experts().bfloat16()(TOKENS, torch.tensor([3, 1, 2, 2], dtype=torch.int32))
    )
    assert picked(report["fault"], "op value position") == ("_grouped_mm", -2, [1])
    assert report["cause"]["id"] == "count-mismatch" and "cumsum" in report["cause"]["fixes"][0]
