"""Tiny checkpoints of the families whose tensors or GGUF files need code of their own."""

import importlib
import pkgutil

MODELS = {
    name: model
    for module in pkgutil.iter_modules(__path__)
    for name, model in importlib.import_module(f"{__name__}.{module.name}").MODELS.items()
}
BY_TYPE = {model.config["model_type"]: model for model in MODELS.values()}
