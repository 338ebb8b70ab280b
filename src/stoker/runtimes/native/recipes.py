"""Which format each matrix of a float checkpoint gets under `--weights`."""

from typing import Literal

from stoker.models.tensors import BLOCKS, Tensor

Role = Literal["embedding", "head", "value", "encoder_value", "down", "router", "unrounded", "other"]

# In order of preference: the first whose blocks divide a row is used. Errors in the head, the values and the
# feed-forward output hurt most, so q4 spends more bits there. Rounding an encoder's values causes half of
# a short text's error, so q8 leaves them in floats.
_RECIPES: dict[str, dict[Role, tuple[str, ...]]] = {
    "bf16": {"other": ()},
    "q8": {"other": ("Q8_0",), "encoder_value": ()},
    "q4": {
        "other": ("Q4_K", "Q5_0"),
        "head": ("Q6_K", "Q8_0"),
        "value": ("Q6_K", "Q8_0"),
        "encoder_value": ("Q8_0",),
        "down": ("Q5_K", "Q5_0"),
    },
}


def choose_format(weights: str, role: Role, tensor: Tensor) -> str:
    if role in ("router", "unrounded"):  # small matrices, whose errors would change choices or reach every value
        return tensor.type
    recipe = _RECIPES[weights]
    fitting = (name for name in recipe.get(role, recipe["other"]) if tensor.shape[1] % BLOCKS[name].values == 0)
    return next(fitting, "F16" if tensor.type == "F16" else "BF16")
