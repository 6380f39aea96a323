"""The fingerprint and the skeleton stay true to models as users have them."""

import collections
import dataclasses
import functools
import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import replay
from tests.models import Custom, Lookup, llama, token_loader, token_rows, train, word_tokenizer
from tests.support import picked, rows

BAD = token_rows(bad=[1])[:4]
Pair = collections.namedtuple("Pair", "left right")
OFFSET = 0


@dataclasses.dataclass
class Bundle:
    pair: Pair
    extras: dict


def test_inputs_come_back_whole(record, folder):
    ids, halves = token_rows()[:4], torch.randn(3, 5).bfloat16().t()
    inputs = Bundle(
        Pair(ids, ids),
        {"halves": halves, "more": [ids[:, ::2], None, 1.5, "text", torch.empty(0, 2)]},
    )
    record(lambda: Custom(lambda self, x: x.pair.left)(inputs))
    kept = replay.load(folder).batch()["x"]
    assert kept.pair[0] is kept.pair[1] and torch.equal(kept.pair[0], ids)
    assert torch.equal(kept.extras["halves"], halves) and torch.equal(
        kept.extras["more"][0], ids[:, ::2]
    )
    assert kept.extras["more"][1:4] == [None, 1.5, "text"]
    assert all(isinstance(load_file(path), dict) for path in folder.rglob("*.safetensors"))


def test_the_users_input_classes_work_in_replay(report_of):
    model = Custom(lambda self, x: self.table(x.pair.right) if isinstance(x, Bundle) else None)
    report = report_of(lambda: model(Bundle(Pair(None, torch.tensor([1, 4])), {})))
    assert report["fault"]["input"] == "x.pair[1][1]"


def test_bytes_are_capped_and_the_loss_is_recorded(record, folder):
    model = nn.Linear(1 << 16, 1)
    record(lambda: [model(torch.ones(8, 1 << 16)) for _ in range(12)], max_bytes=1 << 20)
    crash = replay.load(folder)
    assert set(crash.batches.bytes_left_out) == {2 << 20}
    assert crash.batch()["input"].is_meta
    assert sum(path.stat().st_size for path in folder.rglob("slot-*")) < 1 << 20


def test_a_resize_is_noticed(report_of):
    model = llama()

    def job():
        model(token_rows()[:2])
        model.resize_token_embeddings(60)
        model(BAD)
        model(BAD + 10)

    report = report_of(job)
    assert picked(report["fault"], "step value bound") == (2, 60, 60)


def test_a_replaced_head_and_a_second_model_are_noticed(report_of):
    first, second = Lookup(60), Lookup(60)

    def job():
        first(BAD), second(BAD)
        second.embed = nn.Embedding(50, 4)
        first(BAD), second(BAD)

    assert picked(report_of(job)["fault"], "step module bound") == (1, "embed", 50)


@pytest.mark.parametrize("kept_in", ["attribute", "buffer", "global", "list"])
def test_state_that_changes_between_calls_is_replayed_as_it_was(report_of, monkeypatch, kept_in):
    class Counting(Lookup):
        def __init__(self):
            super().__init__()
            self.count, self.marks = 0, [0]
            self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

        def forward(self, ids):
            return self.embed(ids + self.count + self.pointer + self.marks[-1] + OFFSET)

    model = Counting()

    def job():
        for step in range(9):
            {
                "attribute": lambda n: setattr(model, "count", n),
                "buffer": model.pointer.fill_,
                "global": lambda n: monkeypatch.setitem(globals(), "OFFSET", n),
                "list": model.marks.append,
            }[kept_in](step)
            model(torch.tensor([45]))

    assert picked(report_of(job)["fault"], "step value") == (5, 50)


def test_a_resize_of_a_deep_model_is_noticed_at_once(report_of):
    model = llama(num_hidden_layers=12)

    def job():
        model(token_rows()[:2]), model(token_rows()[:2])
        model.model.embed_tokens.weight.data = torch.zeros(40, 16)
        model(torch.tensor([[40]]))

    assert picked(report_of(job)["fault"], "step bound") == (2, 40)


def test_a_token_added_between_epochs_is_named(report_of):
    tokenizer, model = word_tokenizer(), llama()

    def epoch(text):
        for batch in torch.utils.data.DataLoader(
            [text], collate_fn=lambda rows: tokenizer(rows, return_tensors="pt")
        ):
            model(batch["input_ids"])

    report = report_of(
        lambda: (epoch("w1 w2"), tokenizer.add_tokens(["<late>"]), epoch("w1 <late>"))
    )
    assert report["fault"]["token"] == "<late>"


def test_forward_called_directly(report_of):
    model = llama()
    assert picked(report_of(lambda: model.forward(input_ids=BAD))["fault"], "module value") == (
        "model.embed_tokens",
        50,
    )
    labelled = report_of(lambda: model.forward(input_ids=token_rows()[:4], labels=BAD))
    assert picked(labelled["fault"], "module op") == ("", "nll_loss")


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return model.train()


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))


def with_autocast(model, dtype=torch.bfloat16):
    return torch.autocast("cpu", dtype)(lambda **batch: model(**batch))


def with_accelerate(model):
    from accelerate.utils import convert_outputs_to_fp32

    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    return model


def with_a_lock(model):
    model.lock, model.stream = threading.Lock(), (n for n in range(3))
    return model


@pytest.mark.parametrize(
    "dress",
    [
        with_checkpointing,
        with_lora,
        with_autocast,
        with_accelerate,
        with_a_lock,
        lambda model: with_autocast(model, torch.float16),
        lambda model: torch.compile(model, backend="eager"),
        nn.DataParallel,
    ],
)
def test_a_bad_label_is_found_behind_every_wrapping(report_of, dress):
    model = dress(llama())

    def job():
        for (ids,) in token_loader(bad=[9]):
            model(input_ids=ids.clamp(max=49), labels=ids).loss.backward()

    report = report_of(job)
    assert picked(report["fault"], "op step input") == ("nll_loss", 2, "labels[1, 2]")
    assert (rows(report), report["not_checked"]) == ([9], [])


def test_a_flash_attention_config_replays_offline(report_of):
    model = llama()
    model.config._attn_implementation_internal = "flash_attention_2"

    def job():
        with pytest.raises(
            Exception, match=r"(?i)flash|device|Target 50"
        ):  # which of them depends on the release
            model(input_ids=token_rows()[:4], labels=BAD)

    assert report_of(job)["fault"]["op"] == "nll_loss"


def test_hard_coded_cuda(report_of):
    def body(self, x):
        positions = torch.arange(x.shape[1], device=torch.cuda.current_device()).cuda().to("cuda:1")
        return self.table(
            positions + torch.cuda.LongTensor([0]) + x[0].type("torch.cuda.LongTensor")
        )

    def job():
        with pytest.raises((AssertionError, RuntimeError, IndexError)):
            Custom(body)(torch.zeros(1, 5))

    assert picked(report_of(job)["fault"], "module value") == ("table", 4)


def test_the_users_hooks_and_patches_are_part_of_the_model(report_of, monkeypatch):
    hooked = Lookup()

    def job():
        hooked(BAD % 50)
        hooked.embed.register_forward_pre_hook(lambda module, args: (args[0] % 50,))
        hooked(BAD)

    assert report_of(job)["verdict"] == "not-reproduced"
    monkeypatch.setattr(
        nn.Embedding, "forward", lambda self, ids: F.embedding(ids % 50, self.weight)
    )
    assert report_of(lambda: Lookup()(BAD))["verdict"] == "not-reproduced"


def test_helpers_that_a_forward_pass_leans_on(report_of):
    tokenizer = word_tokenizer()

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    @functools.cache
    def offset():
        return 1

    scripted, compiled = torch.jit.script(halved), torch.compile(halved, backend="eager")

    def body(self, x):
        ids = compiled(scripted(Doubling.apply(Doubling.apply(x))))
        return self.table(
            ids.masked_fill(ids == len(tokenizer) - 48, tokenizer.eos_token_id) + offset()
        )

    report = report_of(lambda: Custom(body)(torch.tensor([2, 3])))
    assert picked(report["fault"], "value position") == (4, [1]), report["summary"]


def halved(x):
    return torch.div(x, 2, rounding_mode="floor")


def test_recurrent_lazy_and_reparametrised_layers(report_of):
    class Mixed(Lookup):
        def __init__(self):
            super().__init__()
            self.rnn, self.lazy = nn.LSTM(4, 4, batch_first=True), nn.LazyLinear(4)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
            self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

        def forward(self, ids):
            packed = nn.utils.rnn.pack_padded_sequence(
                self.embed(ids), [6, 5, 3, 1], batch_first=True
            )
            states = nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]
            return self.encoder(self.normed(self.lazy(states)))

    report = report_of(lambda: train(Mixed(), token_loader(bad=[13])))
    assert rows(report) == [13]
    assert [batch["status"] for batch in report["batches"]][1:] == ["clean", "clean", "fails"]


def test_a_model_that_the_job_drops_is_freed_at_once(folder):
    gc.disable()
    try:
        with replay.capture(folder):
            model, ids = Lookup(), token_rows()
            model(ids)
            gone = [weakref.ref(held) for held in (model, model.embed.weight, ids)]
            del model, ids
            assert [ref() for ref in gone] == [None] * 3
    finally:
        gc.enable()
