"""Events wait in a log until they are filed, and small tensors for a copy that is made anyway."""

import shutil

import torch
from torch.utils.data import DataLoader, TensorDataset

import replay
from replay.record.session import active_session
from replay.store.capture import open_capture
from tests.models import Lookup, token_loader, token_rows, train


def test_a_step_that_is_kept_for_good_outlives_the_ring(folder):
    model, seen = Lookup(), []

    def watch(recorder, number):
        def arrived(data):
            step = recorder.writer.step_of_call(number)
            seen.append((data[0][0], step))
            if step < 2:
                assert recorder.writer.keep_for_good(step, "odd")

        recorder.writer.read_later([torch.tensor([number], dtype=torch.uint8)], arrived)

    with replay.capture(folder, last=2, keep=True):
        for number, batch in enumerate(token_loader()):
            model(batch[0]).sum().backward()
            active_session().safely(watch, number)
    crash = replay.load(folder)
    assert seen == [(number, number) for number in range(6)]
    assert list(crash.batches.step) == [1, 4, 5]
    rows = list(crash.samples.query("step == 1").dataset_index)
    assert torch.equal(crash.batch(0, 1)["ids"], token_rows()[rows])


def test_a_reader_sees_every_step_whether_or_not_it_is_filed_yet(folder):
    model = Lookup()
    with replay.capture(folder, last=3):
        for step, (ids,) in enumerate(DataLoader(TensorDataset(token_rows(count=300)), 2)):
            model(ids).sum().backward()
            if step % 37 == 5:
                (rank,) = open_capture([folder]).ranks
                assert [batch.step for batch in rank.batches] == [step - 2, step - 1, step]
                assert rank.batches[-1].fetches[0].indices == [2 * step, 2 * step + 1]
                assert rank.problems == []


def test_a_log_that_is_lost_is_reported(folder):
    with replay.capture(folder):
        train(Lookup(), token_loader())
        copy = shutil.copytree(folder, folder.with_name("copy"))
    for segment in copy.rglob("landing-*"):
        segment.unlink()
    assert "missing" in open_capture([copy]).ranks[0].problems[0]


def test_skipped_batches_backward_passes_and_a_loaders_end_are_known(folder):
    model = Lookup()
    with replay.capture(folder, last=2, keep=True):
        for number, (ids,) in enumerate(token_loader()):
            if number != 1:
                model(ids).sum().backward()
    (rank,) = open_capture([folder]).ranks
    assert [(fetch.position, fetch.indices[0]) for fetch in rank.unused] == [(1, 4)]
    assert [batch.calls[0].backward_passes for batch in rank.batches] == [3, 4]
    assert rank.loader_ended
