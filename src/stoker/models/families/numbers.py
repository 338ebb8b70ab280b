"""The ranges of the numbers in a config."""

from typing import Annotated

from msgspec import Meta

Size = Annotated[int, Meta(ge=1, le=1 << 30)]
Count = Annotated[int, Meta(ge=0, le=1 << 30)]
HeadSize = Annotated[int, Meta(ge=16, le=512, multiple_of=16)]
Positive = Annotated[float, Meta(ge=1e-30, le=1e30)]  # so that it and its inverse fit in a float32
Coefficient = Annotated[float, Meta(ge=0, le=1000)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Theta = Annotated[float, Meta(gt=1)]
Length = Annotated[int, Meta(ge=2)]
