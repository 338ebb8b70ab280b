"""What a runtime brings to the contract suite, in a module of this folder named `<runtime>_subject.py`:

- `NEEDS`: the module that its extra installs.
- `SUBJECTS`: its tiny models.
- `write_small(source, folder)`: SmolLM2-135M in its format, made from the safetensors folder `source`.

Such a module must be importable without the extra.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Subject:
    name: str
    write: Callable[[Path], Path]  # into an empty folder; gives the model's path
    reference: str = "plain"  # one of `tests.oracle.TINY_VARIANTS` or `tests.runtimes.native.families.oracle.VARIANTS`
    tolerance: float  # the mean error of a logit against transformers
    drift: float  # the largest error of a logit against the same runtime's, when the work is divided differently
    options: dict = field(default_factory=dict)


def subject_modules():
    names = sorted(file.stem for file in Path(__file__).parent.glob("*_subject.py"))
    return {name.removesuffix("_subject"): importlib.import_module(f"tests.runtimes.contract.{name}") for name in names}
