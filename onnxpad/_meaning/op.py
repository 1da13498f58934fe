"""One node as a runtime's limits see it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from onnxpad._meaning.pad import Pad, Shape

CUSTOM_DOMAIN = "onnxpad"
CUSTOM_VERSION = 1
CUSTOM_PAD = f"{CUSTOM_DOMAIN}.Pad"


class Trait(Enum):
    # How a Pad is spelled.
    AMOUNTS_ATTRIBUTE = auto()
    AXES = auto()
    NEGATIVE_AXES = auto()
    INT32_AXES = auto()
    # What is around a Pad.
    CONSTANT_DATA = auto()
    BESIDE_TRANSPOSE = auto()
    FEEDS_CONV = auto()
    FEEDS_CONV_WEIGHT = auto()
    FEEDS_MAX_POOL = auto()
    FEEDS_UNEVEN_AVERAGE = auto()  # its divisor depends on the window: own pads or ceil_mode
    COVERS_POOL_KERNEL = auto()
    # Slice, Concat and Gather.
    WHOLE_FLIP = auto()
    PARTIAL_FLIP = auto()
    COMPUTED = auto()  # bounds or indices known only at run time
    FROM_DATA = auto()  # amounts, bounds or sizes that the sizes of tensors do not decide
    MAY_CUT_NOTHING = auto()  # a part of a border, which on a short axis is empty
    NEGATIVE_ZERO = auto()
    INNER_AXIS = auto()  # any axis but the last
    JOINS_A_CONSTANT = auto()


@dataclass(frozen=True)
class Op:
    """`dtype` is NumPy's name for the type moved, and `shape` is that of the first input."""

    type: str
    opset: int
    dtype: str | None
    shape: Shape | None
    traits: frozenset[Trait] = frozenset()
    inputs: int = 1
    pad: Pad | None = None
