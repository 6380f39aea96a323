import pytest

from replay.cuda.assert_lines import parse_assert
from replay.cuda.kernels import identify

FOR_TWO_MATRICES = '"for 2d-2d grouped gemm, group'


@pytest.mark.parametrize(
    ("place", "condition", "op", "advice"),
    [
        (
            "NanCheck.cu:56: check",
            "!isnan(data[0]) && !isnan(data[1])",
            "check_for_nan",
            "NAN_CHECK",
        ),
        (
            "GroupMMCommon.cuh:55: prepare_grouped_gemm_data",
            "delta >=0",
            "_grouped_mm",
            "offsets decrease",
        ),
        (
            "grouped_common.cuh:90: set_grouped_gemm_args_kernel",
            f"curr_group_end_offset <= K && {FOR_TWO_MATRICES} end offsets",
            "_scaled_grouped_mm",
            "past the end",
        ),
        (
            "grouped_common.cuh:99: set_grouped_gemm_args_kernel",
            f"K_group_size % scale_factor_block_size == 0 && {FOR_TWO_MATRICES} sizes",
            "_scaled_grouped_mm",
            "whole blocks",
        ),
        ("FractionalMaxPool3d.cu:140: backward", "index >= 0", "fractional_max_pool3d", "An index"),
    ],
)
def test_rarer_kernels_are_known_by_their_lines(place, condition, op, advice):
    kernel = identify(
        parse_assert(
            f"/src/{place}: block: [0,0,0], thread: [1,0,0] Assertion `{condition}` failed."
        )
    )
    assert kernel.ops[0] == op and advice in kernel.causes[0].summary
