"""The names in `torch.nn.functional` that run in half and in float32. Edit the lists before `initialize`.

"gelu" is listed as it was in Apex, so that scripts can remove it. It keeps its input's dtype unless it is registered.
"""

FP16_FUNCS = [
    *("conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear"),
]

FP32_FUNCS = [
    *("gelu", "log_softmax", "softmax", "softmin", "softplus"),
    *("cosine_similarity", "group_norm", "layer_norm", "local_response_norm", "normalize"),
    *("grid_sample", "interpolate"),
    *("binary_cross_entropy_with_logits", "cosine_embedding_loss", "cross_entropy", "ctc_loss"),
    *("hinge_embedding_loss", "kl_div", "l1_loss", "margin_ranking_loss", "mse_loss", "multi_margin_loss"),
    *("multilabel_margin_loss", "multilabel_soft_margin_loss", "nll_loss", "poisson_nll_loss", "smooth_l1_loss"),
    *("soft_margin_loss", "triplet_margin_loss"),
]
