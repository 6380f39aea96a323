"""Looking at the job's objects runs none of their code, and no hook of ours raises, whatever it is
handed.
"""

import multiprocessing
import pickle
import types

import cloudpickle
import dill
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

import replay
from tests.models import Lookup, llama, token_loader, token_rows, train
from tests.support import picked, rows

TOUCHED = []


def touchy(base):
    """A class that notes every piece of its own code that is run on an instance."""

    def noted(name):
        def method(self, *args):
            TOUCHED.append(f"{base.__name__}.{name}{args}")
            raise AttributeError(name)

        return method

    hooks = (
        "__getattr__",
        "__getstate__",
        "__reduce__",
        "__reduce_ex__",
        "__deepcopy__",
        "__len__",
        "__iter__",
    )
    members = {name: noted(name) for name in (*hooks, "items", "values", "__repr__")}
    members |= {name: property(noted(name)) for name in ("data", "nbytes", "func", "keywords")}
    return type(f"Touchy{base.__name__}", (base,), {**members, "__module__": __name__})


@pytest.mark.parametrize("base", [object, dict, list])
@pytest.mark.parametrize("stock", [False, True])
def test_no_code_of_a_live_object_is_run(report_of, base, stock):
    thing = touchy(base)()
    thing.shift = 0

    class Net(Lookup):
        def forward(self, ids, extra):
            return self.embed(
                ids + self.config.shift + self.log.shift + extra.__dict__.get("shift", 0)
            )

    class Collate:
        def __init__(self):
            self.helper = thing

        def __call__(self, samples):
            return torch.stack([ids for ids, _ in samples]), thing

    model = llama() if stock else Net()
    if stock:
        model.log = model.config.extra = thing
    else:
        model.log = model.config = thing
    loader = DataLoader([(ids, thing) for ids in token_rows(bad=[9])], 4, collate_fn=Collate())
    TOUCHED.clear()
    report = report_of(
        lambda: [model(ids) if stock else model(ids, extra) for ids, extra in loader]
    )
    assert TOUCHED == []
    assert rows(report) == [9]


def test_a_function_transform_does_not_end_the_recording(report_of):
    def job(model=Lookup()):  # noqa: B008
        torch.func.jacrev(model.head)(torch.ones(4))
        ids = token_rows()
        torch.func.grad(lambda weights: torch.func.functional_call(model, weights, ids).sum())(
            model.state_dict()
        )
        train(model, token_loader(bad=[9]))

    assert rows(report_of(job)) == [9]


def test_a_fault_under_a_function_transform_is_recorded(report_of):
    model = Lookup()
    loss = torch.func.grad(
        lambda weights, ids: torch.func.functional_call(model, weights, ids).sum()
    )
    report = report_of(lambda: [loss(model.state_dict(), ids) for (ids,) in token_loader(bad=[9])])
    assert (report["fault"]["module"], rows(report)) == ("embed", [9])


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("parent_trains", [False, True])
def test_forked_helpers_are_no_restarts(record, folder, investigate, parent_trains):
    model = Lookup()

    def help_out():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        model(token_rows())

    def job():
        for _ in range(3):
            helper = multiprocessing.get_context("fork").Process(target=help_out)
            helper.start()
            helper.join()
        if parent_trains:
            train(model, token_loader(bad=[9]))

    record(job)
    report = investigate().report()
    assert (report["attempts"], rows(report)) == (1, [9] if parent_trains else [])


@pytest.mark.parametrize("pickler", [pickle, cloudpickle, dill])
def test_what_we_patch_can_still_be_pickled(folder, pickler):
    with replay.capture(folder):
        for function in (nn.Module.__call__, torch.compile, _SingleProcessDataLoaderIter.__next__):
            assert pickler.loads(pickler.dumps(function)) is function
        assert pickler.loads(pickler.dumps(nn.Linear(2, 3).__call__))(torch.ones(2)).shape == (3,)


def test_a_loader_that_is_only_duck_typed(report_of):
    class Batches(IterableDataset):
        def __iter__(self):
            return zip(token_rows().split(4), (torch.arange(24) // 21 * 3).split(4))

    real, model = DataLoader(Batches(), batch_size=None), Lookup()
    public = (name for name in dir(real) if name != "batch_sampler" and not name.startswith("__"))
    loader = types.SimpleNamespace(**{name: getattr(real, name) for name in public})
    report = report_of(
        lambda: [
            F.cross_entropy(model(x)[:, 0], y) for x, y in _SingleProcessDataLoaderIter(loader)
        ]
    )
    assert picked(report["fault"], "step op") == (5, "nll_loss")
