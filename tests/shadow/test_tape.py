import gc
import weakref

import torch

from replay.shadow.engine.tape import Tape


def test_running_a_tape_frees_its_tensors_without_a_collection():
    """The replay's process collects garbage rarely, and runs a tape for each of many batches."""
    recorded = torch.arange(3)
    tape = Tape({"ids": recorded})
    tape.add_guard(recorded, torch.Tensor.size)
    tape.finish()
    ids = torch.arange(3)
    still_alive = weakref.ref(ids)
    gc.disable()
    try:
        assert tape.failures({"ids": ids}) == []
        del ids
        assert still_alive() is None
    finally:
        gc.enable()
