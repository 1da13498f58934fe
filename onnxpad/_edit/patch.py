"""Changes to a model, as values. Passes propose them, and only the editor makes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from onnxpad._edit.names import MARK
from onnxpad._meaning.op import Op

Action = Literal[
    "kept",
    "left",
    "simplified",
    "recognised",
    "decomposed",
    "custom_op",
    "merged",
    "fused",
    "removed",
    "restated",
    "moved_out",
    "converted",
    "changed",
]


@dataclass(frozen=True, eq=False)
class Fragment:
    """A small graph, and what each of its inputs reads. `main_node` takes the old node's name.

    The other nodes get `mark` in their names. Any but MARK says that they move no data.
    Their names begin with that of the old node, or of `named_after`.
    """

    graph: ir.Graph
    inputs: Mapping[str, Operand]
    main_node: ir.Node | None = None
    mark: str = MARK
    named_after: ir.Node | None = None


Operand = ir.Value | Fragment


@dataclass(frozen=True, eq=False)
class Patch:
    """Puts something else in the place of each node in `replacements`. With none, it is no edit.

    What only those nodes used goes too, such as the sites that end in `absorbs`. `ops` is what
    the limits are held against. `needs_first` are later nodes that it reads, and that must move up.
    It holds while each dynamic axis of the site is at least `min_length` long.
    """

    action: Action
    why: str
    ops: tuple[Op, ...]
    replacements: Mapping[ir.Node, Operand] = field(default_factory=dict)
    absorbs: tuple[ir.Node, ...] = ()
    needs_first: tuple[ir.Node, ...] = ()
    min_length: int | None = None


@dataclass(frozen=True)
class OwnFunction:
    """Gives `calls` a copy of `function` to themselves."""

    function: ir.Function
    calls: tuple[ir.Node, ...]


@dataclass(frozen=True)
class Declaration:
    """States another type or shape for a value."""

    value: ir.Value
    dtype: ir.DataType | None
    shape: ir.Shape | None


@dataclass(frozen=True)
class Opset:
    """Says that the nodes are of this version. Patches beside it make that true."""

    version: int


@dataclass(frozen=True)
class Name:
    node: ir.Node
    name: str


@dataclass(frozen=True)
class Adapter:
    """Sends an input of the model through `fragment` first, or an output through it last."""

    value: ir.Value
    fragment: Fragment
    is_output: bool


Change = Patch | Adapter | OwnFunction | Declaration | Opset | Name
