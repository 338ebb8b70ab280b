"""A runtime joins the contract suite with a module `<runtime>_subject.py` in this folder, which defines:

- `NEEDS`: the module that its extra installs.
- `SUBJECTS`: its tiny models.
- `write_small(source, folder)`: converts SmolLM2-135M from the safetensors folder `source` to its format.

Such a module must be importable without the extra.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str
    write: Callable[[Path], Path]  # writes into an empty folder, and returns the model's path
    reference: str = "plain"  # one of `tests.oracle.TINY_VARIANTS` or `tests.runtimes.native.families.oracle.VARIANTS`
    tolerance: float  # the mean error of a logit against transformers
    drift: float  # the largest change in a logit when batching or chunking differs
    options: dict = field(default_factory=dict)


def subject_modules():
    names = sorted(file.stem for file in Path(__file__).parent.glob("*_subject.py"))
    return {name.removesuffix("_subject"): importlib.import_module(f"tests.runtimes.contract.{name}") for name in names}
