"""Finds the padding in a model, and changes nothing."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnxpad._analysis.values import Facts, is_pad
from onnxpad._edit.editor import standing_for
from onnxpad._files.convert import all_nodes, name_of
from onnxpad._files.weights import Weights
from onnxpad._meaning.op import Op, Trait
from onnxpad._read import pads as sites
from onnxpad._read.describe import data_nodes, describe, surroundings
from onnxpad._read.pads import Site, Unreadable
from onnxpad._read.recognise import recognise


@dataclass(frozen=True)
class Survey:
    """`sites` are in graph order. `others` are nodes that we wrote and cannot read back."""

    facts: Facts
    sites: list[Site]
    unreadable: dict[ir.Node, Unreadable]
    others: list[list[ir.Node]]


def survey(model: ir.Model, weights: Weights) -> Survey:
    facts = Facts(model, weights)
    nodes = list(all_nodes(model))
    found: dict[ir.Node, Site] = {}
    unreadable = {}
    for node in filter(is_pad, nodes):
        site = sites.read(node, facts)
        if isinstance(site, Site):
            found[node] = site
        else:
            unreadable[node] = site
    found.update((site.last, site) for site in recognise(nodes, facts))
    taken = {node for site in found.values() for node in site.nodes}
    groups = defaultdict(list)
    for node in nodes:
        if node.inputs and node.outputs and (pad := standing_for(name_of(node))):
            groups[node.graph, pad].append(node)
    others = [
        [n for n in data_nodes(group, group[-1].outputs[0]) if n not in taken and not is_pad(n)]
        for group in groups.values()
    ]
    ordered = [found[node] for node in nodes if node in found]
    return Survey(facts, ordered, unreadable, [group for group in others if group])


def ops_of(site: Site, facts: Facts) -> tuple[Op, ...]:
    """The site as it is written now."""
    return tuple(describe(node, facts) for node in data_nodes(site.nodes, site.output))


def around(site: Site, facts: Facts) -> frozenset[Trait]:
    return surroundings(site.source, site.output, site.pad, facts)
