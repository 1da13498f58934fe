"""Removes a pad whose amounts are all zero."""

from __future__ import annotations

from onnxpad._edit.editor import Editor
from onnxpad._passes.log import Log
from onnxpad._read.pads import Site


def remove_empty(sites: list[Site], editor: Editor, log: Log) -> list[Site]:
    """Returns the sites that remain."""
    for site in sites:
        if not site.pad.axes:
            log.record(site, "removed", "Removed, since it pads by nothing.")
            editor.bypass(site.last, site.source)
    return [site for site in sites if site.pad.axes]
