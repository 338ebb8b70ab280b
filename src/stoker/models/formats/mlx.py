"""Undoes the changes that mlx-lm and mlx-vlm make to a checkpoint's tensors, whether or not they quantize it."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stoker.models.tensors import FLOAT_TYPES, QUANT_BLOCKS, TensorInfo

# Parts of names that only MLX uses.
_RENAMED = {
    ".switch_mlp.": ".experts.",
    ".experts.switch_glu.": ".experts.",
    ".embed_q.": ".k_b_proj.",  # It splits latent attention's kv_b_proj, as GGUF files do.
    ".unembed_out.": ".v_b_proj.",
    ".feed_forward.gate_proj.": ".feed_forward.w1.",
    ".feed_forward.up_proj.": ".feed_forward.w3.",
    ".feed_forward.down_proj.": ".feed_forward.w2.",
}


def usual_name(name: str) -> str:
    for part, usual in _RENAMED.items():
        name = name.replace(part, usual)
    return name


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
