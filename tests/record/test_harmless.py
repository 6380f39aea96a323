"""Capture changes nothing that the job can see, and its own failures cost one warning."""

import copy
import errno
import io
import itertools
import os
import random
import shutil
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

import replay
from tests.models import Lookup, token_loader, token_rows


def noisy_training(workers=0, after_step=lambda: None):
    torch.manual_seed(0), random.seed(0)
    model, seen = nn.Sequential(Lookup(), nn.Dropout(0.3)), []
    optimizer = torch.optim.AdamW(model.parameters())
    for ids in DataLoader(
        token_rows(), 8, shuffle=True, num_workers=workers, collate_fn=torch.stack
    ):
        scores = model(ids)[torch.randperm(8)].flatten(0, 1)
        scores[torch.tensor([0, -1])] = random.random()
        loss = F.cross_entropy(scores, torch.multinomial(scores.softmax(-1), 1)[:, 0])
        loss.backward()
        optimizer.step()
        seen.append((ids.tolist(), loss.item()))
        after_step()
    return (
        seen,
        [p.tolist() for p in model.parameters()],
        torch.get_rng_state().tolist(),
        random.getstate(),
    )


@pytest.mark.parametrize("options", [{}, {"guard": True}])
@pytest.mark.parametrize("workers", [0, 2])
def test_training_is_bit_identical(folder, capsys, options, workers):
    with replay.capture(folder, keep=True, **options):
        wrapped = noisy_training(workers)
    assert wrapped == noisy_training(workers)
    assert len(replay.load(folder).batches) == 3
    assert capsys.readouterr().err == ""


def test_every_patch_is_undone_and_success_leaves_nothing(folder):
    import sys

    def state():
        tapped = torch._C._dispatch_has_kernel_for_dispatch_key("aten::gather", "BackendSelect")
        return (
            nn.Module.__call__,
            dict(vars(_BaseDataLoaderIter)),
            sys.excepthook,
            torch.autograd._engine_run_backward,
            tapped,
        )

    before = state()
    with replay.capture(folder):
        assert state() != before
        noisy_training()
    assert state() == before
    assert not folder.exists()


@pytest.mark.filterwarnings("ignore")
def test_saving_scripting_tracing_copying_and_vmap_keep_working(folder, capsys):
    model, ids = Lookup(), token_rows()
    with replay.capture(folder, guard=True):
        expected = model(ids)
        torch.save(model, buffer := io.BytesIO())
        copies = [
            torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
            copy.deepcopy(model),
        ]
        copies += [
            torch.jit.script(model),
            torch.jit.trace(model, ids),
            torch.fx.symbolic_trace(model),
        ]
        copies += [
            torch.export.export(model, (ids,)).module(),
            torch.vmap(model),
            torch.inference_mode()(model),
        ]
        assert all(torch.allclose(other(ids), expected) for other in copies)
    assert capsys.readouterr().err == ""


def test_the_encoder_fast_path_is_kept(folder):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 4, 8), torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
    with torch.no_grad(), pytest.warns(UserWarning, match="nested"):
        bare = model(x, src_key_padding_mask=padding)
    with torch.no_grad(), replay.capture(folder):
        assert torch.equal(model(x, src_key_padding_mask=padding), bare)


class Breaking(Lookup):
    def forward(self, ids):
        hidden = self.embed(ids)
        torch._dynamo.graph_break()
        return self.head(hidden)


def compiled_graphs(style):
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    model = Breaking() if style == "breaks" else Lookup()

    def step(ids):
        return F.cross_entropy(model(ids)[:, 0], ids[:, 0] % 3)

    if style == "step":
        step = torch.compile(step, backend=backend, fullgraph=True)
    elif style == "in place":
        model.compile(backend=backend, fullgraph=True)
    else:
        model = torch.compile(model, backend=backend, fullgraph=style == "whole")
    for (ids,) in token_loader():
        step(ids).backward()
    return graphs


@pytest.mark.parametrize("style", ["whole", "breaks", "in place", "step"])
def test_torch_compile_makes_the_same_graphs(folder, investigate, capsys, style):
    with replay.capture(folder, keep=True):
        wrapped = compiled_graphs(style)
    assert wrapped == compiled_graphs(style)
    assert "capture stopped" not in capsys.readouterr().err
    assert investigate().report()["verdict"] == "not-reproduced"


@pytest.mark.parametrize("code", [errno.ENOSPC, pytest.param(errno.EROFS, marks=pytest.mark.slow)])
def test_whichever_write_fails_training_goes_on_after_one_warning(
    tmp_path, monkeypatch, capsys, investigate, code
):
    bare, pwrite = noisy_training(), os.pwrite
    for failing in itertools.count():
        writes = itertools.count()

        def flaky(*args, failing=failing, writes=writes):
            if next(writes) >= failing:
                raise OSError(code, os.strerror(code))
            return pwrite(*args)

        monkeypatch.setattr(os, "pwrite", flaky)
        with replay.capture(tmp_path / str(failing), keep=True):
            assert noisy_training() == bare
        warnings = capsys.readouterr().err.count("capture stopped")
        if next(writes) <= failing:
            break
        assert warnings == 1
    assert failing > 40 and warnings == 0
    report = investigate(tmp_path / str(failing - 12)).report()
    assert report["verdict"] == "inconclusive" and "stopped early" in report["summary"]


def test_the_folder_is_deleted_under_the_job(folder, capsys):
    with replay.capture(folder):
        assert (
            noisy_training(after_step=lambda: shutil.rmtree(folder, ignore_errors=True))
            == noisy_training()
        )
    assert capsys.readouterr().err.count("capture stopped") == 1


def test_an_exception_from_the_jobs_signal_handler_is_not_taken_for_ours(folder, monkeypatch):
    def preempted(*_):
        raise TimeoutError

    before, pwrite = signal.signal(signal.SIGUSR2, preempted), os.pwrite
    try:
        with replay.capture(folder), monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(
                os, "pwrite", lambda *args: signal.raise_signal(signal.SIGUSR2) or pwrite(*args)
            )
            Lookup()(token_rows())
    finally:
        signal.signal(signal.SIGUSR2, before)


def test_packing_for_one_copy_gives_each_tensors_own_bytes():
    from replay.record.hostcopy import host_bytes, joined

    base = torch.arange(24).view(4, 6)
    tensors = [
        base,
        base.t(),
        base[1, ::2],
        base[:1, 3],
        base[2, 2],
        base > 3,
        base.bfloat16(),
        base[0, :1].expand(3),
    ]
    assert host_bytes(joined(tensors)) == b"".join(map(host_bytes, tensors))
