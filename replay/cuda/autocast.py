"""The precision in which CUDA's autocast runs each op.

It is not the CPU's: `cumsum`, for one, runs in float32.
"""

from __future__ import annotations

from typing import Literal

Policy = Literal["lower", "float32", "widest"]

# From the AT_FORALL lists of ATen/autocast_mode.h, with the names under which Python and the
# dispatcher know them.
_OPS: dict[Policy, str] = {
    "lower": """
        _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
        conv_transpose3d prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
        baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
        scaled_dot_product_attention
    """,
    "float32": """
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
        layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm
        cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss_forward
        nll_loss2d_forward hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss
        margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
        multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
        upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d _upsample_bilinear2d_aa
        _upsample_bicubic2d_aa prod softmax _softmax log_softmax cumprod cumsum linalg_vector_norm
        linalg_matrix_norm sum norm
    """,
    "widest": "addcdiv addcmul atan2 bilinear cross dot vdot grid_sample index_put "
    "tensordot scatter_add",
}
POLICIES = {name: policy for policy, names in _OPS.items() for name in names.split()}
