"""Each model call is paired with the batch, the dataset indices and the step that it really belongs
to.
"""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import replay
from tests.models import Lookup, llama, token_loader, token_rows, train
from tests.support import picked, rows


def assert_paired(folder, steps):
    crash, data = replay.load(folder), token_rows()
    assert list(crash.batches.step) == list(range(steps))
    for step, samples in crash.samples.groupby("step"):
        assert torch.equal(crash.batch(0, step)["ids"], data[list(samples.dataset_index)])
    assert crash.samples.step.nunique() == steps


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "in_order": False},
        {"num_workers": 1, "persistent_workers": True},
    ],
)
def test_indices_survive_shuffling_workers_and_an_abandoned_epoch(record, folder, options):
    if not options.keys() <= inspect.signature(DataLoader).parameters.keys():
        pytest.skip("this torch has no such option")
    model, loader = Lookup(), token_loader(shuffle=True, **options)

    def job():
        model(next(iter(loader))[0]).sum().backward()
        train(model, loader)

    record(job)
    assert_paired(folder, 7)


def test_accelerate_reads_ahead_and_skips(record, folder):
    from accelerate.data_loader import prepare_data_loader, skip_first_batches

    loader = prepare_data_loader(token_loader(shuffle=True), num_processes=1, process_index=0)
    record(lambda: train(Lookup(), skip_first_batches(loader, 2)))
    assert_paired(folder, 4)


def test_a_window_fetched_ahead_with_batches_skipped(record, folder):
    record(lambda: train(Lookup(), list(token_loader(shuffle=True))[1::2]))
    assert_paired(folder, 3)


def test_a_pass_over_the_data_without_a_model_starts_no_step(record, folder):
    model, statistics, loader = Lookup(), token_loader(), token_loader(shuffle=True)

    def job():
        mean = sum(ids.float().mean() for (ids,) in statistics)
        for (ids,) in loader:
            model(ids).sum().backward()
            mean.expand(50)[ids]

    record(job)
    assert_paired(folder, 6)


def test_a_window_whose_inputs_are_changed_on_the_way(report_of):
    model = Lookup()
    report = report_of(
        lambda: [model(ids[:, 1:] + 0).sum().backward() for (ids,) in list(token_loader(bad=[13]))]
    )
    assert (report["fault"]["step"], rows(report)) == (3, [13])


def test_several_models_and_backward_passes_share_a_step(record, folder):
    first, second = Lookup(), Lookup().eval()

    def job():
        for (ids,) in token_loader():
            first(ids).sum().backward()
            second(ids.flip(1)).sum().backward()
            first(ids * 0).sum().backward()

    record(job)
    batches = replay.load(folder).batches
    assert (list(batches.calls), set(batches.phase)) == ([3] * 6, {"train"})


def test_without_a_loader_each_iteration_is_a_step_and_the_ring_keeps_the_last(record, folder):
    model = Lookup()
    record(lambda: [model(token_rows()[n : n + 1]) for n in range(20)], last=3)
    crash = replay.load(folder)
    assert list(crash.batches.step) == [17, 18, 19]
    assert torch.equal(crash.batch(step=18)["ids"], token_rows()[18:19])
    assert len(list(folder.glob("*/*/slot-*"))) == 6  # a call and its audit for each


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_generation_is_one_step(record, folder, use_cache):
    model = llama().eval()
    options = {"min_new_tokens": 30, "max_new_tokens": 30, "use_cache": use_cache}
    record(lambda: [model.generate(token_rows()[n : n + 2], **options) for n in (0, 5)])
    assert replay.load(folder).batches[["phase", "calls"]].values.tolist() == [["generate", 30]] * 2


def test_a_decoding_loop_written_by_hand_is_generation(record, folder):
    model = Lookup().eval()

    @torch.no_grad()
    def job():
        ids = token_rows()[:1]
        for _ in range(5):
            ids = torch.cat([ids, model(ids)[:, -1].argmax(-1, keepdim=True)], 1)

    record(job)
    assert replay.load(folder).batches[["phase", "calls"]].values.tolist() == [["generate", 5]]


def test_code_after_generate_is_no_longer_generation(report_of):
    model = llama().eval()
    report = report_of(lambda: torch.ones(2)[model.generate(token_rows()[:1], max_new_tokens=2)])
    assert picked(report["fault"], "phase module op") == ("eval", None, "index")


def test_a_stream_gives_positions_and_no_dataset_index(report_of):
    class Stream(IterableDataset):
        def __iter__(self):
            return ((row,) for row in token_rows(bad=[13]))

    (sample,) = report_of(lambda: train(Lookup(), DataLoader(Stream(), batch_size=4)))["samples"]
    assert picked(sample, "batch_row dataset_index stream_position") == (1, None, 13)


def test_two_loaders_in_one_loop(report_of):
    labels = torch.zeros(24, dtype=torch.long).index_fill(0, torch.tensor([9]), 3)

    def job(model=Lookup()):  # noqa: B008
        for (ids,), (target,) in zip(
            token_loader(), DataLoader(TensorDataset(labels), batch_size=4)
        ):
            F.cross_entropy(model(ids)[:, 0], target).backward()

    report = report_of(job)
    assert (report["fault"]["step"], rows(report)) == (2, [9])
