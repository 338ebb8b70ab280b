"""Undoes the changes that mlx-lm and mlx-vlm make to a checkpoint's tensors, whether or not they quantize it."""

import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS, TensorInfo

_EXPERTS = re.compile(r"\.(switch_mlp|experts\.switch_glu)\.")


def usual_name(name: str) -> str:
    return _EXPERTS.sub(".experts.", name)


def norms_include_offset(tensors: dict[str, TensorInfo]) -> bool:
    """mlx-lm adds the offset only in models with convolutions. It knows such a file by their axes, as this does."""
    return any(name.endswith(".conv1d.weight") and tensor.shape[-1:] == (1,) for name, tensor in tensors.items())


def channels_first(tensor: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
    """Returns a convolution's weights in PyTorch's `shape`, if MLX has moved their input channels last."""
    is_convolution = len(shape) > 3 or (len(shape) == 3 and shape[1] == 1)
    if not is_convolution or tensor.shape == shape or tensor.shape != (shape[0], *shape[2:], shape[1]):
        return tensor
    if tensor.type not in FLOAT_TYPES:
        return tensor
    return _ChannelsLast(tensor.name, tensor.type, shape, tensor.file, tensor.offset, tensor.shape)


@dataclass(frozen=True)
class _ChannelsLast(TensorInfo):
    stored_shape: tuple[int, ...]

    def rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        stored = TensorInfo.rows(replace(self, shape=self.stored_shape))
        elements = stored.view(f"u{QUANT_BLOCKS[self.type].size}").reshape(self.stored_shape)
        return np.moveaxis(elements, -1, 1).flatten().view(np.uint8).reshape(-1, self.row_size)[start:stop]
