"""One op never ends a replay, and what stands in for it never changes a verdict."""

import functools
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

import replay
from replay.cuda.table import passes_when_compiled
from replay.shadow.device.cuda_calls import pretend_cuda
from replay.store.records import Gpu
from tests.models import Custom

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.rand(5, 6, generator=torch.Generator().manual_seed(0))
EDGES = torch.tensor([[0, 1, 1, 4], [1, 2, 2, 0]])


def checked_thrice(h):
    torch._assert((h.abs() < 1e9).all(), "overflow")
    torch._check(bool((h > -50).all()))
    torch._assert((h < -50).any().logical_not(), "underflow")
    return h


def asserted_thrice(h):
    assert h.sum() < 0 or h.sum() >= 0
    assert (h - 99).max() < 0
    assert (h - 99).min() < 0
    if (h - 99).max() > 0:
        raise ValueError("too large")
    return h


def close_to_itself(h):
    torch.testing.assert_close(h, h.clone())
    return h


def rebound(h):
    held = torch.zeros(1)
    held.data = h.detach()
    return held


# Each takes an unknown tensor of 5 rows, and gives one of as many rows as its number says.
OPS = {
    "lstsq": (lambda h: torch.linalg.lstsq(h.detach(), X).solution, 4),
    "large lstsq": (
        lambda h: torch.linalg.lstsq(h.detach().repeat(2000, 10), X.repeat(2000, 1)).solution,
        40,
    ),
    "geqrf": (lambda h: torch.geqrf(h.detach()).tau, 4),
    "histogram": (lambda h: torch.histogram(h.detach(), 7).hist, 7),
    "fake quantisation": (lambda h: torch.fake_quantize_per_tensor_affine(h, 0.1, 0, 0, 255), 5),
    "a beta draw": (lambda h: distributions.Beta(h.exp(), h.exp()).rsample(), 5),
    "sparse weights": (
        lambda h: torch.sparse_coo_tensor(EDGES, h[0], (5, 5)).coalesce().values(),
        3,
    ),
    "to sparse and back": (lambda h: h.to_sparse().to_dense(), 5),
    "a check in Python": (lambda h: F.gaussian_nll_loss(h, h, h.exp(), reduction="none"), 5),
    "a check in C++": (lambda h: torch.cov(h, aweights=h[0].exp()), 5),
    "three checks": (checked_thrice, 5),
    "the model's own checks": (asserted_thrice, 5),
    "assert_close": (close_to_itself, 5),
    "a gradient": (lambda h: torch.autograd.grad(h.square().sum(), h, create_graph=True)[0], 5),
    "shared memory": (lambda h: h.detach().share_memory_(), 5),
    "addresses": (lambda h: h if h.data_ptr() != (h * 2).data_ptr() else h[:1], 5),
    "tensors in a list": (lambda h: torch.tensor([h.min(), h.max(), 1]), 3),
    "a legacy constructor": (lambda h: torch.Tensor([h.min(), h.max()]), 2),
    "out=": (lambda h: torch.add(h.detach(), 1, out=torch.empty(0)), 5),
    "resize_as_": (lambda h: h.new().resize_as_(h).copy_(h), 5),
    "data =": (rebound, 5),
}


@pytest.mark.parametrize("name", OPS)
def test_an_index_behind_the_op_is_decided(report_of, name):
    op, rows = OPS[name]
    model = Custom(lambda self, index: op(self.router(X))[index])
    report = report_of(lambda: [model(torch.tensor([index])) for index in (0, rows - 1, rows)])
    statuses = [batch["status"] for batch in report["batches"]]
    assert statuses == ["clean", "clean", "fails"], report["not_checked"]
    assert report["fault"]["bound"] == rows


def test_the_values_of_stand_ins_decide_nothing(report_of):
    model = Custom(
        lambda self, x: self.table(torch.histogram(self.router(x).detach(), 40).hist.long() // 9)
    )
    report = report_of(lambda: model(X))
    assert (report["verdict"], report["suspects"][0]["op"]) == ("inconclusive", "embedding")


@pytest.mark.parametrize("last", [0, 19])
def test_a_size_that_the_weights_set_proves_nothing(report_of, last):
    model = Custom(lambda self, index: self.router(X).to_sparse().values()[index])
    report = report_of(lambda: model(torch.tensor([last])))
    assert report["verdict"] == "inconclusive"


@pytest.fixture(scope="module")
def library():
    ops = torch.library.Library("replay_tests", "DEF")
    ops.define("doubled(Tensor x) -> Tensor")
    ops.impl("doubled", lambda x: torch.cat([x, x]), "CPU")
    ops.define("large_rows(Tensor x) -> Tensor")
    ops.impl("large_rows", lambda x: x[x[:, 0] > 1000], "CPU")
    return ops


@pytest.mark.parametrize(
    ("name", "verdict"), [("doubled", "clean"), ("large_rows", "inconclusive")]
)
def test_a_custom_op_without_a_shape_function(library, name, verdict):
    model = Custom(lambda self, index: getattr(torch.ops.replay_tests, name)(self.router(X))[index])
    assert (
        replay.preflight(model, [torch.tensor([4])], step=lambda model, batch: model(batch)).verdict
        == verdict
    )


def test_a_draw_on_stand_ins_leaves_the_hosts_generator_alone(report_of):
    def body(self, x):
        torch.geqrf(self.router(x).detach())
        return self.table(torch.randint(5, (1,)))

    torch.manual_seed(1)
    model, done = Custom(body), []
    report = report_of(lambda: [done.append(model(X)) for _ in range(100)])
    assert (report["fault"]["step"], report["fault"]["value"]) == (len(done), 4)


@pytest.mark.parametrize("make", [torch.tensor, torch.LongTensor])
def test_a_tensor_in_a_list_is_read_anew_for_each_batch(report_of, make):
    model = Custom(lambda self, ids: self.table(make([ids[0], ids[1]])))
    report = report_of(lambda: [model(torch.tensor([0, last])) for last in (1, 2, 4)])
    assert [batch["status"] for batch in report["batches"]] == ["clean", "clean", "fails"]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 6)

    def forward(self, x):
        scores = self.router(x)
        return x + scores.flatten()[(scores.sigmoid() * len(x)).long()]


def test_a_gap_is_said_once_for_all_batches_and_layers(report_of):
    model = nn.Sequential(Routed(), Routed(), Routed())
    report = report_of(lambda: [model(X[:rows]) for rows in (2, 3, 4)])
    assert len(report["not_checked"]) == 1, report["not_checked"]
    assert "2 other layers" in report["not_checked"][0]["what"]


def test_a_library_that_is_missing_here_is_to_be_installed(monkeypatch, report_of):
    def body(self, x):
        import only_in_the_job

        return only_in_the_job.same(self.router(x))

    monkeypatch.setitem(sys.modules, "only_in_the_job", types.SimpleNamespace(same=lambda x: x))
    (gap,) = report_of(lambda: Custom(body)(X))["not_checked"]
    assert gap["remedy"].startswith("install only_in_the_job here")


def test_the_guard_is_offered_with_what_it_needs_to_see_a_compiled_model(report_of):
    model = torch.compile(nn.Sequential(Routed()), backend="eager")
    (gap,) = report_of(lambda: model(X))["not_checked"]
    assert "--guard (TORCHDYNAMO_DISABLE=1" in gap["remedy"]


@pytest.mark.parametrize(
    ("version", "wraps"), [("2.11.0+cu128", True), ("2.9.1", True), ("2.13.0a0", False)]
)
@pytest.mark.parametrize("op", ["embedding", "gather", "nll_loss"])
def test_an_older_inductor_wraps_a_negative_index(op, version, wraps):
    finding = types.SimpleNamespace(op=op, bound=50, min=-1, max=49)
    assert passes_when_compiled(finding, version) == wraps
    finding.max = 50
    assert not passes_when_compiled(finding, version)


@torch.library.custom_op("replay_tests_own::rows", mutates_args=())
def rows_at(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return x[index]


@torch.library.custom_op("replay_tests_own::fused", mutates_args=())
def fused(x: torch.Tensor) -> torch.Tensor:
    x.data_ptr()
    return torch.cat([x, x])


fused.register_fake(lambda x: x.new_empty(2 * len(x), x.shape[1]))


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        (lambda self, index: rows_at(self.router(X), index), 5),
        (lambda self, index: torch.ops.replay_tests_own.rows(self.router(X), index), 5),
        (lambda self, index: fused(self.router(X))[index], 10),
        (lambda self, index: torch.ops.replay_tests_own.fused.default(self.router(X))[index], 10),
    ],
)
def test_the_users_own_custom_op_is_replayed(report_of, body, rows):
    model = Custom(body)
    report = report_of(lambda: [model(torch.tensor([index])) for index in (0, rows - 1, rows)])
    assert [batch["status"] for batch in report["batches"]] == ["clean", "clean", "fails"], report[
        "not_checked"
    ]


def test_an_op_whose_library_is_not_loaded_is_named(library, record, investigate):
    record(lambda: Custom(lambda self, x: torch.ops.replay_tests.doubled(self.router(x)))(X))
    (outcome,) = investigate().verdicts[0].outcomes
    assert [call.kernel for call in outcome.kernel_calls] == ["replay_tests::doubled"]
    assert "replay_tests::doubled, whose kernel is not here" in outcome.stop.gap.what


@pytest.mark.parametrize(("counts", "verdict"), [(False, "not-reproduced"), (True, "inconclusive")])
def test_a_loop_that_runs_until_it_converges_is_cut_short(report_of, counts, verdict):
    def body(self, index):
        error, rounds = self.router(X), 0
        while error.abs().max() > 0.1:
            error, rounds = error / 2, rounds + 1
        return error.repeat(99, 1)[index + rounds * counts]

    assert report_of(lambda: Custom(body)(torch.tensor([3])))["verdict"] == verdict


@pytest.mark.parametrize(("shift", "verdict"), [(0, "not-reproduced"), (9, "inconclusive")])
def test_a_branch_inside_a_branch_is_tried_both_ways(report_of, shift, verdict):
    def body(self, index):
        scores = self.router(X)
        if torch.equal(scores, scores * 2):  # noqa: SIM102
            if torch.equal(scores, scores * 3):
                index = index + shift
        return self.table(index)

    assert report_of(lambda: Custom(body)(torch.tensor([3])))["verdict"] == verdict


def shifted(index, by):
    return index + by


@pytest.mark.parametrize(
    "wrap", [torch.autocast("cpu", enabled=False), torch.compile(backend="eager")]
)
def test_a_model_keeps_a_function_that_torch_has_wrapped(report_of, wrap):
    model = Custom(lambda self, index: self.table(self.shift(index)))
    model.shift = functools.partial(wrap(shifted), by=1)
    assert report_of(lambda: model(torch.tensor([3])))["fault"]["value"] == 4


def test_torchs_own_streams_and_events_work_on_the_pretended_gpu():
    with pretend_cuda(Gpu()):
        stream = torch.Stream(device="cuda")
        event = torch.Event(device="cuda")
        event.record(stream)
        assert stream.query() and event.query()
