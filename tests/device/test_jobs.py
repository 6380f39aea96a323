"""Capture, guard and diagnose on `cuda`.

Each job has a process of its own, since an assert ruins the context.
"""

import json

import pytest

from tests.support import (
    CRASHES,
    DEVICE_ENVIRONMENT,
    DEVICE_RUNNER,
    capture,
    copy_case,
    needs_hub,
    picked,
    rows,
    run,
    script,
    simulated_only,
    two_devices,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("ddp-rotary-cache", marks=two_devices),
        "one-based-labels-workers",
        pytest.param("bert-long-text-eval", marks=[pytest.mark.slow, needs_hub]),
        pytest.param("gnn-batched-edges", marks=pytest.mark.slow),
        pytest.param("tts-stop-token-nan", marks=pytest.mark.slow),
    ],
)
def test_an_assert_on_the_device(name, tmp_path, investigate):
    command = copy_case(name, tmp_path, runner=next(iter(DEVICE_RUNNER), None))[1]
    done = capture(command, tmp_path, env=DEVICE_ENVIRONMENT)
    expect, report = (
        json.loads((CRASHES / name / "case.json").read_text())["expect"],
        investigate().report(),
    )
    assert done.returncode and report["ended"] == "assert" and report["log"]["agrees"]
    assert picked(report["fault"], "rank module op value") == picked(expect, "rank module op value")
    assert rows(report) == expect["rows"]
    assert report["ranks"][0]["gpu"]["uuid"].startswith("GPU-")


MIXED_PRECISION = """
    labels[17] = int(sys.argv[-1] == "bad") * 3
    model, side = Net().cuda(), torch.cuda.Stream()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cuda")
    for x, y in DataLoader(TensorDataset(ids, labels), 4, pin_memory=True, num_workers=1):
        with torch.cuda.stream(side):
            x, y = x.cuda(non_blocking=True), y.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        with torch.autocast("cuda", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        print(loss.item())
    print(torch.cuda.get_rng_state().tolist(), torch.get_rng_state().sum())
"""


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--guard"], marks=pytest.mark.slow)], ids=["plain", "guard"]
)
def test_mixed_precision_with_a_pinned_loader_and_a_side_stream(
    command_for, tmp_path, investigate, flags
):
    command = command_for(MIXED_PRECISION)
    bare = run(command, tmp_path, DEVICE_ENVIRONMENT)
    assert bare.returncode == 0, bare.stderr
    assert capture(command, tmp_path, *flags, env=DEVICE_ENVIRONMENT).stdout == bare.stdout
    assert capture([*command, "bad"], tmp_path, *flags, env=DEVICE_ENVIRONMENT).returncode
    report = investigate().report()
    assert (report["fault"]["op"], rows(report)) == ("nll_loss", [17])


@simulated_only
def test_one_blocking_copy_for_a_call_an_op_and_a_backward_pass(on_device):
    done = on_device(
        """
        import simgpu
        model, x, y = Net().cuda(), ids.cuda(), labels.cuda()
        for _ in range(4):
            before = simgpu.counts()["syncs"]
            F.cross_entropy(model(x), y).backward()
            print(simgpu.counts()["syncs"] - before)
        """
    )
    assert done.stdout.split() == ["5", "3", "3", "3"]  # a new model costs two more


def test_a_job_may_forbid_syncs(on_device, investigate):
    body = """
        model, x, y = Net().cuda(), ids.cuda(), labels.cuda()
        torch.cuda.set_sync_debug_mode("error")
        F.cross_entropy(model(x), y)
        print(torch.cuda.get_sync_debug_mode())
    """
    assert on_device(body).stdout == "2\n"
    assert investigate().report()["verdict"] == "not-reproduced"


def test_an_assert_that_surfaces_in_our_copy_is_the_jobs_own(on_device, investigate):
    done = on_device(
        "model, good = Net().cuda(), ids.cuda(); model(good); model(good + 50); model(good)"
    )
    assert done.returncode and "device-side assert" in done.stderr
    assert investigate().report()["fault"]["step"] == 1


def test_the_context_survives_the_guard(on_device):
    body = """
        import contextlib, replay
        model = Net().cuda()
        with contextlib.suppress(replay.GuardError):
            model(ids.cuda() + 50)
        print(model(ids.cuda()).cpu().shape)
    """
    assert "[24, 3]" in on_device(body, "--guard").stdout


def test_an_index_error_on_the_host_is_no_assert(on_device, investigate):
    body = """
        class Mixed(Net):
            def forward(self, ids):
                return super().forward(ids) * torch.ones(3)[torch.tensor([len(ids)])].item()
        Mixed().cuda()(ids.cuda())
    """
    assert "IndexError" in on_device(body).stderr
    assert picked(investigate().report(), "verdict ended") == ("not-reproduced", "exception")


GRAPHED = """
    {spoil}
    model, x, y = Net().cuda().eval(), ids[:4].cuda(), labels[:4].cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            loss = F.cross_entropy(model(x[:, 1:]), y)
    for new_x, new_y in DataLoader(TensorDataset(ids, labels), 4):
        x.copy_(new_x), y.copy_(new_y)
        graph.replay()
        print(loss.item())
"""


@pytest.mark.parametrize(
    ("spoil", "op", "flags"),
    [("ids[13, 2] = 50", "embedding", []), ("labels[13] = 3", "nll_loss", ["--guard"])],
)
def test_a_fault_in_a_cuda_graph(on_device, investigate, spoil, op, flags):
    done = on_device(GRAPHED.format(spoil=spoil), *flags)
    report = investigate().report()
    assert ("GuardError" in done.stderr) == bool(flags)
    assert (report["verdict"], report["fault"]["op"], rows(report)) == ("reproduced", op, [13])


def test_a_healthy_cuda_graph_runs_and_is_not_cleared(on_device, investigate):
    assert len(on_device(GRAPHED.format(spoil="")).stdout.split()) == 6
    assert "CUDA graphs" in investigate().report()["summary"]


@two_devices
@pytest.mark.parametrize(
    ("spoil", "verdict"), [("ids[15, 2] = 50", "reproduced"), ("pass", "not-reproduced")]
)
def test_data_parallel_is_replayed_replica_by_replica(on_device, investigate, spoil, verdict):
    on_device(f"{spoil}; train(nn.DataParallel(Net().cuda(), [0, 1]))")
    report = investigate().report()
    assert (report["verdict"], report["self_check"]["differed"]) == (verdict, 0)
    if verdict == "reproduced":
        assert (*picked(report["fault"], "position input"), rows(report)) == (
            [1, 2],
            "ids[3, 2]",
            [15],
        )


def test_a_forward_pass_that_asks_about_its_device(on_device, investigate):
    body = """
        class Curious(Net):
            def __init__(self):
                super().__init__()
                self.stream, self.generator = torch.cuda.Stream(), torch.Generator("cuda")

            def forward(self, ids):
                answers = [ids.is_cuda, ids.device.type == "cuda", ids.cpu().is_cpu, not torch.ones(1).is_cuda]
                answers += [torch.cuda.is_available(), self.head.weight.device == ids.device, "cuda" in ids.type()]
                answers += [torch.zeros(1).to(ids).is_cuda, ids.new_tensor([1]).is_cuda, ids.get_device() == 0]
                with torch.cuda.stream(self.stream), torch.cuda.device(ids.device):
                    torch.rand(2, device="cuda", generator=self.generator)
                    torch.cuda.Event().record()
                torch.cuda.current_stream().wait_stream(self.stream)
                return super().forward(ids + all(answers))

        ids = ids % 49
        ids[13, 2] = 49
        train(Curious().cuda())
    """
    on_device(body)
    report = investigate().report()
    assert (report["fault"]["value"], rows(report), report["not_checked"]) == (50, [13], [])


def test_dropout_on_the_gpu_keeps_weights_from_settling_the_verdict(
    on_device, investigate, tmp_path
):
    body = """
        from safetensors.torch import save_file
        class Routed(Net):
            def forward(self, ids):
                return self.embed.weight[:2][super().forward(ids).argmax(-1)]

        model = Routed().cuda().train(sys.argv[-1] != "eval")
        with torch.no_grad():
            model.head.bias.copy_(torch.tensor([99.0, 0, 0]))
        save_file({name: value.cpu() for name, value in model.state_dict().items()}, "weights.safetensors")
        model(ids.cuda())
    """
    on_device(body)
    report = investigate(weights=tmp_path / "weights.safetensors").report()
    assert (report["verdict"], report["weights"]["checkpoint"]["same"]) == ("inconclusive", True)
    on_device(body.replace('sys.argv[-1] != "eval"', "False"))
    assert (
        investigate(weights=tmp_path / "weights.safetensors").report()["verdict"]
        == "not-reproduced"
    )


AUTOCAST_CALLS = (
    *(
        "x @ x",
        "F.linear(x, x)",
        "torch.einsum('ij,jk', x, x)",
        "F.conv1d(x[None], x[..., None])",
        "x.exp()",
        "x**2",
    ),
    *(
        "2**x",
        "1 / x",
        "x.cumsum(0)",
        "x.sum()",
        "x.mean()",
        "x.softmax(0)",
        "F.softmin(x, 0)",
        "F.normalize(x)",
    ),
    *(
        "x.norm()",
        "F.layer_norm(x, [4])",
        "F.cosine_similarity(x, x)",
        "torch.cdist(x, x)",
        "F.mse_loss(x, x)",
    ),
    *(
        "x + x",
        "x.sigmoid()",
        "x.sqrt()",
        "x.clone().exp_()",
        "x.sum(dtype=torch.half)",
        "torch.cat([x, x])",
    ),
    *(
        "x.addcmul(x, x.float())",
        "F.interpolate(x[None], 8)",
        "x.cpu().float() @ x.cpu().float()",
        "x.double() @ x.double()",
    ),
    *("F.cross_entropy(x, x)", "torch.tensordot(x, x)", "x.var()", "torch.logsumexp(x, 0)"),
)


def test_autocast_is_cudas(tmp_path):
    """The device runs torch's own autocast kernels, so it is the oracle for our table."""
    from replay.shadow.device.cuda_calls import pretend_cuda
    from replay.shadow.device.fake_cuda import FakeCudaMode
    from replay.shadow.engine.dispatch import Engine
    from replay.shadow.engine.guesses import Guesses
    from replay.shadow.engine.ledger import OpLedger
    from replay.shadow.engine.tape import Tape
    from replay.store.records import Gpu

    source = f"""
        import torch, torch.nn.functional as F
        dtypes = []
        for dtype in (torch.bfloat16, torch.float32):
            x = torch.ones(4, 4, dtype=dtype).cuda()
            with torch.autocast("cuda", torch.bfloat16):
                dtypes += [f"{{call}} {{eval(call).dtype}}" for call in {AUTOCAST_CALLS}]
    """
    name = script(tmp_path, f"{source}    print(*dtypes, sep='\\n')")
    real = run(["python", *DEVICE_RUNNER, name], tmp_path, DEVICE_ENVIRONMENT)
    engine, replayed = (
        Engine(OpLedger({}), Guesses(), Tape({}), on_host=False),
        {"print": lambda *_, **__: None},
    )
    with pretend_cuda(Gpu()), engine, FakeCudaMode(engine):
        exec((tmp_path / name).read_text(), replayed)
    assert replayed["dtypes"] == real.stdout.splitlines(), real.stderr
