"""What every command shares: exit statuses, JSON on failure, and streams that may be full."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from onnxpad._report import REPORT_FORMAT, OnnxPadError


def print_json(**fields: object) -> None:
    click.echo(json.dumps({"format": REPORT_FORMAT, **fields}, indent=2))


def exits(command: Callable[..., bool]) -> Callable[..., None]:
    """Exit 0 if the command returns true, 1 if false, and 2 on bad input."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        try:
            sys.exit(0 if command(**options) else 1)
        except OnnxPadError as error:
            if options["as_json"]:
                print_json(ok=False, error=str(error))
            click.echo(f"error: {error}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(130)

    return wrapper


class Program(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # a console's code page lacks most names
                stream.reconfigure(errors="backslashreplace")
        try:
            return super().main(*arguments, **options)
        except OSError as error:
            with contextlib.suppress(OSError):
                click.echo(f"error: Cannot write the output: {error.strerror}.", err=True)
                # Or Python would try once more on its way out, and complain.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(2)

    def invoke(self, ctx: click.Context) -> Any:
        wants_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if wants_json:
                print_json(ok=False, error=error.format_message())
            raise
