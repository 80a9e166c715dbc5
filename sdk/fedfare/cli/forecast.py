"""`fedfare forecast`. Its options are made from the fields of the job's `forecast` section."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from fedfare.cli.common import AsJson, new_app
from fedfare.cli.forecast_text import forecast_text
from fedfare.forecasting import forecast_inputs
from fedfare_billing.forecast import forecast as forecast_of
from fedfare_billing.forecast.fleet import KINDS, SIZE
from fedfare_billing.forecast.options import option_name
from fedfare_core.errors import InputError
from fedfare_core.spec.forecast import Forecast

app = new_app()

_METAVARS = {"check_in": "device|server", "rollout": "s3|cdn|release", "prices": "BOOK"}


def _with_assumptions(command: Callable[..., None]) -> Callable[..., None]:
    """Turn the command's `**assumptions` into one option for each plain field of the section."""
    parameters = list(inspect.signature(command).parameters.values())[:-1]
    for name, field in Forecast.model_fields.items():
        if name not in command.__annotations__:
            metavar = _METAVARS.get(name, "SIZE" if KINDS.get(name) is SIZE else "NUMBER")
            option = typer.Option(f"--{option_name(name)}", metavar=metavar, help=field.description)
            hint = command.__annotations__[name] = Annotated[str | None, option]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=None, annotation=hint))
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


@app.command()
@_with_assumptions
def forecast(
    start: Annotated[
        Path | None,
        typer.Argument(metavar="[JOB | DIR]", help="A job's file, or a finished run's folder."),
    ] = None,
    as_json: AsJson = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report with charts.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=A,B,C",
            help="Tabulate and chart an input, such as model-size=15KB,500KB,1MB.",
        ),
    ] = None,
    servers: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROLE.FIELD=VALUE",
            help="Change a role's type, count, days or side, such as portal.type=m5.xlarge.",
        ),
    ] = None,
    **assumptions: Any,
) -> None:
    """Price a job on a real fleet, beside centralized training.

    Start from bare numbers, from a job, or from a finished run, whose measurements replace the
    guesses. Sizes read as 500KB or 1.5MiB, and counts as 12M or 12,000,000.
    """
    options = {name: value for name, value in assumptions.items() if value is not None}
    options |= {"vary": vary} if vary else {}
    options |= dict(map(_server_option, servers or []))
    inputs, subject = forecast_inputs(start, options)
    result = forecast_of(inputs)
    if html:
        # Only a page needs the templates.
        from fedfare_dashboard.forecast_report import forecast_report

        _write(html, forecast_report(inputs, subject))
    if as_json:
        typer.echo(result.to_json(), nl=False)  # as bytes, it is UTF-8 in any locale
    else:
        print(forecast_text(result))
    if html:
        print(f"\nThe report is {html}", file=sys.stderr)


def _server_option(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    role, _, field = name.rpartition(".")
    if not (role and field and value):
        raise InputError(f"--servers {text}: write ROLE.FIELD=VALUE, such as portal.count=2.")
    return f"servers.{name}", value


def _write(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--html: cannot write {path}: {error.strerror}.") from None
