"""What a replay without weights may claim, and what it may not."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.models import Custom, llama, token_rows
from tests.support import picked

X = torch.ones(5, 6)


def choice(self, x):
    return self.router(x).argmax(-1)


def overwritten(self, x):
    index = torch.full((5,), 99)
    index[:] = choice(self, x)
    return self.table(index)


def overwritten_through_an_alias(self, x):
    index = torch.zeros(5, dtype=torch.long)
    index.view(5, 1).add_((self.router(x)[:, :1] * 0).long())
    return self.table(index)


def experts(self, x):
    hits = F.one_hot(self.router(x).topk(2).indices, 4).permute(2, 1, 0)
    out = torch.zeros_like(x)
    for expert in hits.sum((1, 2)).nonzero():
        _, tokens = torch.where(hits[expert[0]])
        out.index_add_(0, tokens, x[tokens] * self.table.weight[expert[0]])
    return out


def counted_by_weights(self, x):
    return self.table(torch.arange(int((self.router(x) > 9).sum())))


def guarded_against_nan(self, x):
    if not self.router(x).isfinite().all():
        raise ValueError("overflow")
    return self.table(x.long())


def bad_on_one_branch(self, x):
    return self.table(x.long() + (9 if self.router(x).sum() > 1e9 else 0))


def bad_on_both_branches(self, x):
    scale = 2 if self.router(x).sum() > 0 else 1
    return self.table(x.long() * 9) * scale


def reshaped_in_place(self, x):
    return self.router(x).unsqueeze_(0).transpose_(1, 2).gather(2, torch.full((1, 1, 1), 5))


@torch.inference_mode()
def in_inference_mode(self, x):
    return F.cross_entropy(self.router(x), x[:, 0].long() * 4)


def swallowing(self, x):
    try:
        return self.table(x.long() * 4)
    except Exception:
        return x


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        (lambda self, x: self.table(choice(self, x)), "not-reproduced"),
        (lambda self, x: self.table(self.router(x).sort().indices // 2 + 2), "not-reproduced"),
        (lambda self, x: self.table(self.router(x).long().clamp(0, 3)), "not-reproduced"),
        (lambda self, x: self.table(self.router(x).long().abs().clamp(0, 9) % 4), "not-reproduced"),
        (lambda self, x: self.table.weight[choice(self, x) - 4], "not-reproduced"),
        (
            lambda self, x: self.table(torch.bucketize(self.router(x), torch.tensor([0.0, 1, 2]))),
            "not-reproduced",
        ),
        (
            lambda self, x: self.table(self.router(x).clamp(0, 3).long()),
            "inconclusive",
        ),  # NaN survives a clamp
        (lambda self, x: self.table.weight[:3][choice(self, x)], "inconclusive"),
        (lambda self, x: F.one_hot(torch.zeros_like(choice(self, x)) + 4, 4), "reproduced"),
        (overwritten, "not-reproduced"),
        (overwritten_through_an_alias, "inconclusive"),
        (experts, "not-reproduced"),
        (counted_by_weights, "inconclusive"),
        (guarded_against_nan, "not-reproduced"),
        (bad_on_one_branch, "inconclusive"),
        (bad_on_both_branches, "reproduced"),
        (reshaped_in_place, "reproduced"),
        (in_inference_mode, "reproduced"),
        (swallowing, "reproduced"),
    ],
)
def test_verdicts(report_of, body, verdict):
    torch.manual_seed(0)
    report = report_of(lambda: Custom(body)(X))
    assert report["verdict"] == verdict, report["summary"]
    assert "stopped" not in report["summary"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: int(torch.randint(5, ())),
        lambda: random.randrange(5),
        lambda: int(np.random.randint(5)),
    ],
)
def test_draws_on_the_host_repeat_exactly(report_of, draw):
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    model, done = Custom(lambda self, x: self.table(torch.tensor([draw()]))), []
    report = report_of(lambda: [done.append(model(X)) for _ in range(100)])
    assert picked(report["fault"], "step value") == (len(done), 4)
    assert [batch["status"] for batch in report["batches"]].count("fails") == 1


def test_a_draw_that_cannot_be_repeated_is_only_a_suspect(report_of):
    def body(self, x):
        return self.table(torch.randint(5, (64,), generator=torch.Generator()))

    report = report_of(lambda: Custom(body)(X))
    assert (report["verdict"], report["suspects"][0]["op"]) == ("inconclusive", "embedding")


def test_a_custom_kernel_degrades_the_verdict(report_of):
    report = report_of(lambda: Custom(lambda self, x: self.router(x).data_ptr())(X))
    assert report["verdict"] == "inconclusive" and "custom kernel" in report["summary"]


def test_the_tape_decides_each_batch_as_a_full_replay_does(record, investigate):
    def body(self, x):
        index = torch.zeros(3, dtype=torch.long)
        index[1:] = x[:2]
        index = index[x > 0] if x[2] > 2 else index + x.tolist()[2]
        return (
            self.table(index).sum()
            + self.router.weight[torch.cat([x[:1] % 4, choice(self, X)])].sum()
        )

    model, draws = (
        Custom(body),
        torch.randint(0, 5, (60, 3), generator=torch.Generator().manual_seed(0)),
    )
    failed = []

    def job():
        for x in draws:
            try:
                model(x)
                failed.append(False)
            except IndexError:
                failed.append(True)

    record(job, last=60)
    assert [verdict.status for verdict in investigate().verdicts] == [
        "fails" if bad else "clean" for bad in failed
    ]
    assert 10 < sum(failed) < 50


def test_a_decoding_step_replays_with_its_cache_as_shapes(report_of):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(
        GPT2Config(vocab_size=50, n_positions=10, n_embd=8, n_layer=3, n_head=1)
    ).eval()
    for cache in (None, "static"):
        options = {"max_new_tokens": 9, "pad_token_id": 0, "cache_implementation": cache}
        report = report_of(lambda options=options: model.generate(token_rows()[:2], **options))
        assert picked(report["fault"], "phase module value") == ("generate", "transformer.wpe", 10)
        assert "max_length=10" in report["cause"]["fixes"][0]


def test_hidden_states_are_collected_in_replay(report_of):
    inner = llama()
    model = Custom(
        lambda self, x: self.inner(x, output_hidden_states=True).hidden_states[2][:, x[0, :1]]
    )
    model.inner = inner
    report = report_of(lambda: [model(torch.tensor([[first, 2, 3]])) for first in (0, 1, 3)])
    assert [batch["status"] for batch in report["batches"]] == ["clean", "clean", "fails"]
