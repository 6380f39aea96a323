"""What a model does only on a GPU: draws, streams, and kernels that call asserting ops of their
own.
"""

import pytest

from tests.support import SILENT_DEATH

pytestmark = pytest.mark.gpu
DRAWS = {
    "integers": "torch.randint(5001, (2,), device=ids.device)",
    "rounded": "(torch.rand(2, device=ids.device) * 5000).round().long()",
    "normal": "(torch.randn(2, device=ids.device) * 100 + 2500).long()",
    "legacy": "torch.cuda.LongTensor(2).random_(5001)",
    "in_place": "ids.new(2).random_(5001)",
    "generator": "torch.randint(5001, (2,), device='cuda', generator=torch.Generator('cuda'))",
    "read_back": "torch.tensor([torch.randint(5001, (), device='cuda').item()]).cuda()",
}


def test_each_draw_on_the_device_is_a_suspect(on_device, investigate):
    lookups = "; ".join(f"self.tables['{name}']({draw})" for name, draw in DRAWS.items())
    job = f"""
        class Noisy(Net):
            def forward(self, ids):
                {lookups}
                return super().forward(ids)

        model = Noisy()
        model.tables = nn.ModuleDict({{name: nn.Embedding(5000, 1) for name in {list(DRAWS)}}})
        train(model.cuda())
        os.kill(os.getpid(), signal.SIGKILL)
    """
    on_device(job, env=SILENT_DEATH)
    report = investigate().report()
    assert report["verdict"] == "inconclusive"
    assert {suspect["module"] for suspect in report["suspects"]} == {
        f"tables.{name}" for name in DRAWS
    }


def test_a_draw_on_the_default_device_is_a_suspect(on_device, investigate):
    job = """
        class Noisy(Net):
            def forward(self, ids):
                return super().forward(ids), self.table(torch.randint(5001, (2,)))

        torch.set_default_device("cuda")
        model = Noisy()
        model.table = nn.Embedding(5000, 1)
        for batch in ids.cuda().split(4):
            model(batch)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    on_device(job, env=SILENT_DEATH)
    assert [suspect["module"] for suspect in investigate().report()["suspects"]] == ["table"]


def test_calls_that_concern_only_the_device_change_no_verdict(on_device, investigate):
    job = """
        class Streamed(Net):
            def forward(self, ids):
                side = torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side), torch.device("cuda"):
                    ids.record_stream(side)
                    shift = torch.zeros(1, dtype=torch.long)
                torch.cuda.current_stream().wait_stream(side)
                torch.cuda._sleep(1)
                return super().forward(ids + shift if shift.is_cuda else ids + 50)

        train(Streamed().cuda())
        os.kill(os.getpid(), signal.SIGKILL)
    """
    on_device(job)
    report = investigate().report()
    assert report["verdict"] == "not-reproduced", report["not_checked"]


def test_asserting_ops_inside_a_cuda_kernel_are_no_difference(on_device, investigate):
    job = """
        plain = torch.topk

        def topk_as_on_cuda(scores, k):
            values, places = plain(scores, k)
            return values, places.gather(-1, values.argsort(descending=True))

        class Routed(Net):
            def forward(self, ids):
                scores = self.embed(ids)
                return self.head(scores.gather(-1, torch.topk(scores, 8)[1])).mean(1)

        # As a frame of torch, its ops count as those of the line that calls it.
        torch.topk = type(topk_as_on_cuda)(topk_as_on_cuda.__code__, {"__name__": "torch.native", "plain": plain})
        train(Routed().cuda())
        os.kill(os.getpid(), signal.SIGKILL)
    """
    on_device(job)
    report = investigate().report()
    assert report["verdict"] == "not-reproduced", report["not_checked"]
    assert report["self_check"]["agreed"]
