"""Events wait in a log until they are filed, and small tensors for a copy that is made anyway."""

import torch

import replay
from replay.record.session import active_session
from tests.models import Lookup, token_loader, token_rows


def test_a_step_that_is_kept_for_good_outlives_the_ring(folder):
    model, seen = Lookup(), []

    def watch(recorder, number):
        def arrived(data):
            step = recorder.journal.step_of_call(number)
            seen.append((data[0][0], step))
            if step < 2:
                assert recorder.journal.keep_for_good(step, "odd")

        recorder.journal.read_later([torch.tensor([number], dtype=torch.uint8)], arrived)

    with replay.capture(folder, last=2, keep=True):
        for number, batch in enumerate(token_loader()):
            model(batch[0]).sum().backward()
            active_session().safely(watch, number)
    crash = replay.load(folder)
    assert seen == [(number, number) for number in range(6)]
    assert list(crash.batches.step) == [1, 4, 5]
    rows = list(crash.samples.query("step == 1").dataset_index)
    assert torch.equal(crash.batch(0, 1)["ids"], token_rows()[rows])
