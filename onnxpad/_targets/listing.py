"""The table as plain data, for `onnxpad targets` and the docs."""

from __future__ import annotations

from typing import Any

from onnxpad._targets import RUNTIMES
from onnxpad._targets.limit import Limit, Measured, Read


def releases(limit: Limit) -> str:
    bounds = (limit.since and f"from {limit.since}", limit.fixed_in and f"before {limit.fixed_in}")
    return ", ".join(filter(None, bounds)) or "all"


def table() -> list[dict[str, Any]]:
    return [
        {
            "name": runtime.name,
            "title": runtime.title,
            "evidence": runtime.evidence,
            "oldest": runtime.oldest,
            "newest": runtime.newest,
            "limits": [_row(limit) for limit in runtime.limits],
        }
        for runtime in RUNTIMES.values()
    ]


def _row(limit: Limit) -> dict[str, Any]:
    evidence = limit.evidence
    return {
        "code": limit.code,
        "effect": limit.effect.value,
        "releases": releases(limit),
        "cause": limit.cause,
        "evidence": "measured" if isinstance(evidence, Measured) else evidence and "source",
        "source": evidence.where if isinstance(evidence, Read) else None,
    }
