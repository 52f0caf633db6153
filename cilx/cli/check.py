"""`cilx check`"""

from typing import Annotated

import typer
from typer import Argument

from cilx.cli.console import JsonFlag, create_console, print_json, reserve_stdout_for_json
from cilx.cli.run import AddonOption, OverrideOption, PluginOption, parse_override


def check(
    method: Annotated[str, Argument(help="A method; see `cilx list method`.")],
    addons: AddonOption = None,
    overrides: OverrideOption = None,
    plugins: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check on a tiny run that METHOD resumes exactly, reads no other task's images, and can be captured."""
    from cilx.catalog import load_files
    from cilx.report.terminal import build_key_value_table
    from cilx.testing import check_method

    with reserve_stdout_for_json(as_json):
        load_files(plugins or [])
        violations = check_method(method, addons or (), dict(map(parse_override, overrides or [])))
    if as_json:
        print_json(violations)
    else:
        rows = ((name, f"FAILED: {text}" if text else "passed") for name, text in violations.items())
        create_console().print(build_key_value_table(rows))
    if any(violations.values()):
        raise typer.Exit(1)
