"""Reports as text. Whatever came from a model goes through `printable`, and is never markup."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxpad._report import Finding, Report, printable

_COLOURS = {"error": "red", "warning": "yellow", "info": "cyan"}
_COLOURS |= {"failed": "red", "not compared": "yellow", "verified": "green"}
_EVIDENCE = {
    "source": "from source, not run",
    "measured": "measured",
    "definition": "by definition",
}
_INDENT = " " * 9


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False)


def say(*parts: str | tuple[str, str]) -> None:
    pieces = [(part, "") if isinstance(part, str) else part for part in parts]
    text = Text.assemble(*((printable(words), style) for words, style in pieces))
    _console().print(text, soft_wrap=True)


def grid(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = _console()
    if not console.is_terminal:
        console.width = 200
    with console.capture() as captured:
        console.print(table)
    console.file.write("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def check_report(report: Report, model: Path) -> None:
    findings(report.findings, model)
    grid(
        ("target", "errors", "warnings", "evidence"),
        (
            (t.target, t.errors or "-", t.warnings or "-", _EVIDENCE[t.evidence])
            for t in report.targets
        ),
    )
    say()
    say(f"{count(report.pads['found'], 'pad')}. ", _verdict(report))


def fix_report(report: Report, model: Path) -> None:
    findings(report.findings, model)
    outcomes = ", ".join(
        f"{n} {k.replace('_', ' ')}" for k, n in report.pads.items() if k != "found"
    )
    say(f"Pads:  {report.pads['found']:,}{outcomes and f' ({outcomes})'}")
    say(f"Nodes: {report.nodes_before:,} -> {report.nodes_after:,}")
    if report.opset_before != report.opset_after:
        say(f"Opset: {report.opset_before} -> {report.opset_after}")
    for step in report.verification:
        subject = f"{step.subject.capitalize()} on {step.runtime}: "
        say(
            subject.replace(" on the def", " against the def"),
            (step.status, _COLOURS[step.status]),
            f" ({step.detail})",
        )
    failing = [
        f"{t.target} (from source)" if t.evidence == "source" else t.target
        for t in report.targets
        if t.errors and not t.requested
    ]
    if failing:
        say(f"It would still fail on {', '.join(failing)}. Add -t for any that you ship to.")
    if report.output is None:
        say(("Nothing was written.", "bold red"))
    else:
        say(f"Wrote {report.output}. ", _verdict(report))


def targets(table: Sequence[dict[str, Any]]) -> None:
    for runtime in table:
        span = f", {runtime['oldest']} to {runtime['newest']}" if runtime["oldest"] else ""
        say(
            (runtime["name"], "bold"),
            f"  {runtime['title']}{span} ({_EVIDENCE[runtime['evidence']]})",
        )
        columns = ("code", "effect", "releases", "cause")
        grid(columns, ([limit[column] for column in columns] for limit in runtime["limits"]))
        say()


def _verdict(report: Report) -> tuple[str, str]:
    requested = [t for t in report.targets if t.requested]
    names = ", ".join(f"{t.target}{' (from source)' * (t.evidence == 'source')}" for t in requested)
    return (
        (f"No errors on {names}.", "bold green")
        if report.ok
        else (f"Errors remain on {names}.", "bold red")
    )


def findings(found: Sequence[Finding], model: Path) -> None:
    alike = defaultdict(list)
    for f in found:
        alike[f.severity, f.code, f.targets, f.cause, f.remedy, f.evidence].append(f.node)
    for key in sorted(alike, key=lambda key: list(_COLOURS).index(key[0])):
        (severity, code, affected, cause, remedy, evidence), nodes = key, alike[key]
        where = nodes[0] + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")
        on = f"  [{', '.join(affected)}]" if affected else ""
        say((f"{severity:<9}", _COLOURS[severity]), (code, "bold"), where and f"  {where}", on)
        say(_INDENT, cause, " (From source, not run.)" if evidence == "source" else "")
        say(_INDENT, remedy.replace("fix MODEL", f"fix {shlex.quote(str(model))}"))
    if found:
        say()
