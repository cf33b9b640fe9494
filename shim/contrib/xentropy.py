"""`apex.contrib.xentropy`, on torch's cross entropy."""

import torch.nn.functional as F
from torch import Tensor


class SoftmaxCrossEntropyLoss:
    """Stands in for Apex's autograd function, of which scripts only call `apply`."""

    @staticmethod
    def apply(
        logits: Tensor, labels: Tensor, smoothing: float = 0.0, padding_idx: int = 0, half_to_float: bool = False
    ) -> Tensor:
        """Each row's loss, in float32.

        Args:
            logits: one row of scores for each label.
            labels: the right classes.
            smoothing: the share of the target that is spread evenly over all classes.
            padding_idx: rows with this label get a loss of 0. By default that is class 0, as in Apex.
            half_to_float: has no effect, since the result is float32 either way.
        """
        ignored = int(padding_idx)
        return F.cross_entropy(
            logits.float(), labels, reduction="none", ignore_index=ignored, label_smoothing=smoothing
        )
