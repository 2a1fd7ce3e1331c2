"""GPT-2's linear layer on our kernels."""

from torch import Tensor
from transformers import pytorch_utils

from cutebuild.nn.linear import linear_of


class Conv1D(pytorch_utils.Conv1D):
    """transformers' `Conv1D`, whose weight is [in, out]."""

    def forward(self, x: Tensor) -> Tensor:
        return linear_of(x, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        return f"cutebuild.{super().__repr__()}"
