"""The `cilx` command."""

import typer

from cilx.cli.cache import cache
from cilx.cli.check import check
from cilx.cli.console import report_errors
from cilx.cli.extend import extend
from cilx.cli.listing import list_components
from cilx.cli.models import evaluate, export, features, predict, register
from cilx.cli.results import analyze, compare, show
from cilx.cli.run import run
from cilx.cli.sweep import schema, sweep

app = typer.Typer(
    help="Class-incremental learning experiments: fast, resumable and tracked in MLflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(report_errors(run))
app.command()(report_errors(extend))
app.command()(report_errors(sweep))
app.command()(report_errors(compare))
app.command()(report_errors(show))
app.command()(report_errors(analyze))
app.command()(report_errors(predict))
app.command()(report_errors(evaluate))
app.command()(report_errors(export))
app.command()(report_errors(register))
app.command()(report_errors(features))
app.command()(report_errors(check))
app.command("list")(report_errors(list_components))
app.command()(report_errors(schema))
app.command()(report_errors(cache))
