"""A server's CUDA graph, whose static inputs are inference tensors and so count no writes."""

import pytest

from tests.support import SILENT_DEATH, picked

pytestmark = pytest.mark.gpu
SERVER = """
with torch.inference_mode():
    model, static, graph = Net().cuda().eval(), ids[:8].cuda(), torch.cuda.CUDAGraph()
    model(static[:4])
    with torch.cuda.graph(graph):
        output = model(static[:4])
    ids[13, 2] = 50
    for batch in ids.split(4):
        static[:4].copy_(batch)
        graph.replay()
        print(output.sum().item())
"""


def test_its_refilled_inputs_are_recorded(on_device, investigate):
    assert on_device(SERVER, env=SILENT_DEATH).returncode
    report = investigate().report()
    assert (report["verdict"], picked(report["fault"], "op value position")) == (
        "reproduced",
        ("embedding", 50, [1, 2]),
    )
