"""Which ops print which assert line, why they do, and what block and thread reveal.

One entry a kernel.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from . import usual_causes as usual
from .assert_lines import AssertLine
from .usual_causes import UsualCause

LOOKUP = (usual.TOKEN, usual.LENGTH, usual.TOKEN_TYPE, usual.INDEX)
INDEXING = (usual.INDEX, usual.IGNORE_LABEL)
SAMPLING = (usual.NON_FINITE, usual.NEGATIVE_WEIGHT, usual.ZERO_SUM)
BINARY_INPUT = (usual.NON_FINITE, usual.PROBABILITY)
_LABEL = (usual.LABEL,)


@dataclass(frozen=True)
class Locator:
    """Maps a thread to a number, and says what that number is."""

    number: Callable[[tuple[int, ...], tuple[int, ...]], int]
    noun: str
    meaning: str
    exact: bool = False


@dataclass(frozen=True)
class Kernel:
    """The kernels that print one kind of assert line."""

    # Searched in "file:line:function:condition" without spaces, which a wrapped line may have lost
    pattern: str
    ops: tuple[str, ...]
    causes: tuple[UsualCause, ...]
    locator: Locator | None = None
    remark: str = ""


_GATHERED_ROW = Locator(
    lambda block, thread: block[0],
    "flat index",
    "For ids shaped [batch, length], divmod(index, length) gives the row and the column.",
    exact=True,
)
_SELECTED_ELEMENT = Locator(
    lambda block, thread: 128 * block[0] + thread[0],
    "output element",
    "Divide by the embedding width for the flat index. Large batches loop, "
    "so it may lie further on.",
)
_UNREDUCED_ROW = Locator(
    lambda block, thread: 1024 * block[0] + thread[0],
    "target row",
    "Counted after any shift or flatten.",
    exact=True,
)
_REDUCED_ROW = Locator(
    lambda block, thread: thread[0],
    "target row",
    "Exact for up to 32 rows; with more, it is the row modulo the thread count (32 to 1024).",
)
_UNREDUCED_PIXEL = Locator(
    lambda block, thread: 1024 * block[0] + thread[0],
    "target element",
    "Modulo the batch size, it is the sample.",
    exact=True,
)
_REDUCED_IMAGE = Locator(
    lambda block, thread: block[0],
    "sample",
    "Exact below about 512x512 pixels; for larger targets, divide by ceil(H*W/1024)//128.",
)
_MARGIN_ROW = Locator(
    lambda block, thread: block[0], "target row", "One block handles one row.", exact=True
)
_BAG_CHUNK = Locator(
    lambda block, thread: 8 * block[0] + thread[1],
    "chunk",
    "Divide by ceil(width/32) for the bag. Large batches loop, so it may lie further on.",
)
_INDEXED_ELEMENT = Locator(
    lambda block, thread: 512 * block[0] + thread[0],
    "output element",
    "Or 128, 256 or 384 further on: each thread handles four.",
)
_GROUP = Locator(
    lambda block, thread: thread[0], "group", "One thread checks one group's offset.", exact=True
)

SCATTERS = ("scatter", "scatter_add", "scatter_reduce")
_GROUPED = ("_grouped_mm", "_scaled_grouped_mm")
# In deterministic mode these run as a sorting index_put_, whose range check is a bare
# _assert_async.
_VIA_INDEX_PUT = ("index_put", *SCATTERS, "index_add", "index_copy")
_DETERMINISTIC = (
    "index_put prints this line when it accumulates. "
    "Under torch.use_deterministic_algorithms(True) it always does, and scatter, scatter_add, "
    "scatter_reduce, index_add and index_copy can run through it."
)

TRITON = Kernel(
    "",
    ("embedding", "index", "gather", "nll_loss", "index_select", "index_put", "scatter"),
    LOOKUP + _LABEL,
)
UNKNOWN = Kernel("", (), (usual.OWN_CHECK,))

# The first match wins, so narrow patterns come before the broad ones of the same file.
KERNELS = (
    Kernel("one_hot:|Classvaluesmust", ("one_hot",), _LABEL + INDEXING),
    Kernel(
        r"sumofprobabilities|cumdist|sum>accZero|gt\(sum,",
        ("multinomial",),
        (usual.ZERO_SUM, usual.NON_FINITE),
    ),
    Kernel(
        "probabilitytensorcontains", ("multinomial",), (usual.NON_FINITE, usual.NEGATIVE_WEIGHT)
    ),
    Kernel("[Mm]ultinomial|renormRowsL1|THCTensorRandom", ("multinomial",), SAMPLING),
    Kernel("dynamicdimensionbytesize", _GROUPED, (usual.UNALIGNED_GROUP,), _GROUP),
    Kernel("%scale_factor_block_size", ("_scaled_grouped_mm",), (usual.PART_OF_A_BLOCK,)),
    Kernel(r"^grouped_common\.cuh|dgroupedgemm,", ("_scaled_grouped_mm",), (usual.OFFSETS,)),
    Kernel("^NanCheck|checkForNaN|HasNanFP8", ("check_for_nan",), (usual.NAN_IN_A_COLLECTIVE,)),
    Kernel(
        "expectedgemmdimension|expectedoffsettobeless|grouped_gemm|GroupMM",
        _GROUPED,
        (usual.OFFSETS,),
        _GROUP,
    ),
    Kernel(
        "vectorized_gather|vectorizedgather|ind<ind_dim_size(?!.*scatter)",
        ("embedding", "index_select", "index", "gather"),
        LOOKUP,
        _GATHERED_ROW,
    ),
    Kernel("indexSelectLargeIndex", ("embedding", "index_select"), LOOKUP, _SELECTED_ELEMENT),
    Kernel("indexSelect|srcSelectDimSize", ("embedding", "index_select"), LOOKUP),
    Kernel(r"embedding_renorm|^Embedding\.cu", ("embedding", "embedding_bag"), LOOKUP),
    Kernel("end>=begin", ("embedding_bag",), (usual.OFFSETS,), _BAG_CHUNK),
    Kernel("EmbeddingBag|<numRows", ("embedding_bag",), (usual.INDEX, usual.TOKEN), _BAG_CHUNK),
    Kernel("masked_scatter|totalElements<=srcSize", ("masked_scatter",), (usual.PLACEHOLDERS,)),
    Kernel("take_put|idx<numel", ("take", "put"), INDEXING),
    Kernel("index_copy|indexCopy|dstCopyDimSize", ("index_copy",), INDEXING),
    Kernel("indexFill|dstFillDimSize|idx>=-self_dim_size", ("index_fill",), INDEXING),
    Kernel("idx<self_dim_size", ("index_copy", "index_fill"), INDEXING),
    Kernel("indexFunc|indexAdd|dstAddDimSize", ("index_add", "index_reduce"), INDEXING),
    Kernel(r"sizes\[i\]", ("index", "index_put"), (*INDEXING, usual.LENGTH), _INDEXED_ELEMENT),
    Kernel("idx>=-size&&idx<size", ("index_select",), INDEXING),
    Kernel(r"THCudaTensor_gather|indexValue<src\.sizes", ("gather",), INDEXING),
    Kernel("THCudaTensor_scatterAdd|tma_?scatter", ("scatter_add", "index_add"), INDEXING),
    Kernel(
        "THCudaTensor_scatter|indexValue>=0",
        ("scatter", "one_hot", "scatter_add"),
        INDEXING + _LABEL,
    ),
    Kernel("vectorized_?scatter", (*SCATTERS, "index_add"), INDEXING),
    Kernel(
        "scattergatherkernel",
        ("gather", *SCATTERS, "one_hot", "embedding", "index_select"),
        (*INDEXING, usual.LABEL, usual.TOKEN),
    ),
    Kernel("ScatterGather|idx_dim<index_size", ("gather", *SCATTERS, "one_hot"), INDEXING + _LABEL),
    Kernel("NLLLoss2d.*input_index>=0", ("nll_loss",), (usual.HUGE_LOGITS,)),
    Kernel("nll_loss2d_forward_no_reduce", ("nll_loss",), _LABEL, _UNREDUCED_PIXEL),
    Kernel(
        "nll_loss2d_forward|SpatialClassNLLCriterion_updateOutput_kernel",
        ("nll_loss",),
        _LABEL,
        _REDUCED_IMAGE,
    ),
    Kernel("NLLLoss2d|SpatialClassNLL", ("nll_loss",), _LABEL),
    Kernel("cur_target", ("nll_loss",), _LABEL, _UNREDUCED_ROW),
    Kernel(
        r"nll_loss_forward_reduce\w*2d|Criterion_updateOutput_kernel:",
        ("nll_loss",),
        _LABEL,
        _REDUCED_ROW,
    ),
    Kernel("nll_loss|ClassNLL|<n_classes", ("nll_loss",), _LABEL),
    Kernel("target_val>=", ("binary_cross_entropy",), (usual.BINARY_TARGET, usual.NON_FINITE)),
    Kernel(r"input_val>=|BCECriterion|input>=0\.&&", ("binary_cross_entropy",), BINARY_INPUT),
    Kernel("MultiMargin|targetindexisoutof", ("multi_margin_loss",), _LABEL, _MARGIN_ROW),
    Kernel(r"0<=p\d?&&p\d?<=1", ("bernoulli",), BINARY_INPUT),
    Kernel("lambda>=0|Poisson", ("poisson",), (usual.NON_FINITE, usual.NEGATIVE_WEIGHT)),
    Kernel(r"^Repeat\.cu|cumsum_ptr|repeat>=0", ("repeat_interleave",), (usual.REPEATS,)),
    Kernel("unpooling3d|Unpooling.*:index>=0", ("max_unpool3d",), (usual.INDEX,)),
    Kernel("Unpooling|maxind", ("max_unpool2d",), (usual.INDEX,)),
    Kernel("FractionalMaxPool2d", ("fractional_max_pool2d",), (usual.INDEX,)),
    Kernel("FractionalMaxPool3d", ("fractional_max_pool3d",), (usual.INDEX,)),
    Kernel("SegmentReduce|lengths_data", ("segment_reduce",), (usual.OFFSETS,)),
    Kernel("ValidateCompressed|cond&&message", ("sparse_compressed_tensor",), (usual.INDEX,)),
    # Windows drops the message. Elsewhere multinomial has one, and index_put has none.
    Kernel(
        r"^TensorCompare\.cu:\d*::",
        ("multinomial", *_VIA_INDEX_PUT, "_assert_async"),
        SAMPLING + INDEXING,
        remark=_DETERMINISTIC,
    ),
    Kernel(
        r"input\[0\]!=|_assert_async\w*:$",
        (*_VIA_INDEX_PUT, "multinomial", "_assert_async"),
        (*INDEXING, usual.NON_FINITE, usual.OWN_CHECK),
        remark=_DETERMINISTIC,
    ),
    Kernel(r"_assert_async|^TensorCompare\.cu", ("_assert_async",), (usual.OWN_CHECK,)),
)

# For ops that share kernels with others, or have several. The rest take their kernel's causes.
_CAUSES_OF_OP = {
    "embedding": LOOKUP,
    "index_select": INDEXING,
    "index": (*INDEXING, usual.LENGTH),
    "index_put": INDEXING,
    "gather": INDEXING + _LABEL,
    **dict.fromkeys(SCATTERS, INDEXING + _LABEL),
    "nll_loss": _LABEL,
    "multinomial": SAMPLING,
    "binary_cross_entropy": (*BINARY_INPUT, usual.BINARY_TARGET),
}


def identify(line: AssertLine) -> Kernel:
    text = f"{line.file}:{line.line or ''}:{line.function}:{line.condition}".replace(" ", "")
    for kernel in KERNELS:
        if re.search(kernel.pattern, text):
            return kernel
    if line.is_triton and ("tmp" in text or "indexoutofbounds" in text):
        return TRITON
    return UNKNOWN


def causes_of(op: str) -> tuple[UsualCause, ...]:
    """Return the usual causes of an op's assert, commonest first."""
    if op in _CAUSES_OF_OP:
        return _CAUSES_OF_OP[op]
    return tuple(cause for kernel in KERNELS if kernel.ops[0] == op for cause in kernel.causes)


def triton_bound(line: AssertLine) -> int | None:
    """Return the size that the index had to stay below, which only Inductor prints."""
    if not line.is_triton:
        return None
    found = re.search(r"< ?(\d{1,18})\"?$", line.condition)
    return int(found[1]) if found else None
