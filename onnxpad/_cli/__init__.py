"""The command line. onnx is imported inside the commands, so that --help answers at once."""

# ruff: noqa: PLC0415

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import gc
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from onnxpad import __version__
from onnxpad._report import REPORT_FORMAT, OnnxPadError, Report, VerificationError

_PATH = click.Path(path_type=Path, readable=False)
_model = click.argument("model", type=_PATH)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
_input = click.option(
    "--input", "arrays", multiple=True, metavar="NAME=FILE.npy", help="Values for one input."
)
_shape = click.option(
    "--shape", "shapes", multiple=True, metavar="NAME=1x3x64x64", help="The shape of one input."
)


def _targets(default: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    text = f"NAME or NAME@OLDEST_VERSION; repeat for several. Default: {default}."
    return click.option("-t", "--target", "targets", multiple=True, metavar="TARGET", help=text)


def _print_json(**fields: object) -> None:
    click.echo(json.dumps({"format": REPORT_FORMAT, **fields}, indent=2))


def _exits(command: Callable[..., bool]) -> Callable[..., None]:
    """Exit 0 if the command returns true, 1 if false, and 2 on bad input."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        try:
            sys.exit(0 if command(**options) else 1)
        except OnnxPadError as error:
            if options["as_json"]:
                _print_json(ok=False, error=str(error))
            click.echo(f"error: {error}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(130)

    return wrapper


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and nothing in a pipe."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console

    with Console(stderr=True).status("Starting") as status:
        yield status.update


def _show(report: Report, model: Path, *, as_json: bool, fixed: bool) -> bool:
    from onnxpad._cli import render

    if as_json:
        click.echo(report.to_json())
    else:
        (render.fix_report if fixed else render.check_report)(report, model)
    return report.ok


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="onnxpad", message="%(prog)s %(version)s")
def main() -> None:
    """Make the padding in an ONNX model right, on the accelerator and fast.

    Exit status: 0, no error remains; 1, an error remains or verification failed; 2, bad input.
    """
    # A graph is many small objects that live to the end, so searching them for cycles is wasted.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)


@main.command()
@_model
@click.option("-o", "--output", type=_PATH, help="Default: MODEL.fixed.onnx.")
@_targets("ort-cpu")
@click.option(
    "--opset",
    default="auto",
    metavar="auto|keep|N",
    help="auto keeps the opset, but raises a model that wraps to 19 if the targets gain by it.",
)
@click.option("--any-size", is_flag=True, help="Also rewrite pads that raise on a short input.")
@click.option(
    "--custom-op", is_flag=True, help="Write onnxpad's faster Pad, which needs its library."
)
@click.option("--no-verify", is_flag=True, help="Do not compare the result with the original.")
@_input
@_shape
@_json
@_exits
def fix(
    *,
    model: Path,
    output: Path | None,
    targets: tuple[str, ...],
    opset: str,
    any_size: bool,
    custom_op: bool,
    no_verify: bool,
    arrays: tuple[str, ...],
    shapes: tuple[str, ...],
    as_json: bool,
) -> bool:
    """Write every pad in the best form for the targets.

    \b
    Examples:
      onnxpad fix model.onnx
      onnxpad fix model.onnx -t ort-cpu@1.20 -t ort-webgpu -o shipped.onnx
      onnxpad fix voice.onnx --shape audio=1x16000 --input rate=rate.npy
    """
    try:
        with _progress() as progress:
            from onnxpad._api.fix import run_fix
            from onnxpad._cli.arguments import read_inputs
            from onnxpad._forms.choice import Goal
            from onnxpad._targets import DEFAULT, parse

            goal = Goal(parse(targets or DEFAULT), any_size, custom_op)
            stem = model.stem if model.suffix.lower() == ".onnx" else model.name
            output = output or model.parent / f"{stem}.fixed.onnx"
            inputs = read_inputs(arrays, shapes)
            report = run_fix(
                model, output, goal, opset, verify=not no_verify, inputs=inputs, progress=progress
            ).report
    except VerificationError as error:
        report = error.report
    return _show(report, model, as_json=as_json, fixed=True)


@main.command()
@_model
@_targets("all, with the exit status of ort-cpu")
@_json
@_exits
def check(*, model: Path, targets: tuple[str, ...], as_json: bool) -> bool:
    """Show what is wrong with a model's padding. Changes nothing.

    \b
    Examples:
      onnxpad check model.onnx
      onnxpad check model.onnx -t ort-cuda@1.24 --json
    """
    with _progress() as progress:
        progress("Reading the model")
        from onnxpad._api import fix

        report = fix.check(model, target=targets or None)
    return _show(report, model, as_json=as_json, fixed=False)


@main.command()
@_model
@click.option(
    "-t",
    "--target",
    "targets",
    multiple=True,
    metavar="TARGET",
    help="ort-cpu (the default), ort-cuda or ort-webgpu.",
)
@_input
@_shape
@click.option("-o", "--output", type=_PATH, metavar="OUT.npz", help="Save the outputs.")
@click.option("--profile", is_flag=True, help="Also show padding's share of the time.")
@_json
@_exits
def run(
    *,
    model: Path,
    targets: tuple[str, ...],
    arrays: tuple[str, ...],
    shapes: tuple[str, ...],
    output: Path | None,
    profile: bool,
    as_json: bool,
) -> bool:
    """Run a model on onnxruntime, and show where each pad ran.

    Inputs that are not given are generated.

    \b
    Examples:
      onnxpad run model.onnx -t ort-webgpu
      onnxpad run model.onnx --input image=image.npy -o outputs.npz --profile
    """
    with _progress() as progress:
        progress("Running the model")
        from onnxpad._api import run as _run
        from onnxpad._cli import render_runs
        from onnxpad._cli.arguments import read_inputs
        from onnxpad._targets import DEFAULT

        inputs = read_inputs(arrays, shapes)
        report = _run.run(model, ",".join(targets) or DEFAULT, inputs, output, timed=profile)
    if as_json:
        _print_json(ok=report.error is None, **dataclasses.asdict(report))
    else:
        render_runs.run_report(report, model)
    return report.error is None


@main.command("targets")
@click.option("--probe", is_flag=True, help="Hold the table against each installed runtime.")
@_json
@_exits
def list_targets(*, probe: bool, as_json: bool) -> bool:
    """Show the table of what each runtime gets wrong."""
    from onnxpad._cli import render, render_runs
    from onnxpad._targets.listing import table

    probes = []
    if probe:
        with _progress() as progress:
            from onnxpad._api.probe import probe_installed

            probes = probe_installed(progress)
    ok = all(row.agrees for runtime in probes for row in runtime.limits)
    if as_json:
        _print_json(ok=ok, targets=table(), probes=list(map(dataclasses.asdict, probes)))
    elif probe:
        render_runs.probes(probes)
    else:
        render.targets(table())
    return ok
