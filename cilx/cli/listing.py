"""`cilx list`"""

from typing import Annotated, Any

from typer import Argument

from cilx.cli.console import JsonFlag, create_console, print_json
from cilx.cli.run import PluginOption


def list_components(
    what: Annotated[
        str | None, Argument(metavar="[KIND|NAME]", help="A kind, such as method, or a name, such as rad.")
    ] = None,
    plugins: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List the methods, add-ons, backbones, data sets, protocols and recipes, or one component's fields."""
    from rich.text import Text

    from cilx.catalog import load_files
    from cilx.config.describe import describe_components
    from cilx.report.reproductions import list_reproductions
    from cilx.report.terminal import build_key_value_table, build_table

    load_files(plugins or [])
    entries, by_name = describe_components(what)
    for entry in entries:
        if entry["kind"] in ("method", "addon"):
            entry["reproductions"] = [reproduction.to_dict() for reproduction in list_reproductions(entry["name"])]
    if as_json:
        print_json(entries)
        return
    output = create_console()
    if not by_name:
        for kind in dict.fromkeys(entry["kind"] for entry in entries):
            listed = [(f"  {entry['name']}", entry["summary"]) for entry in entries if entry["kind"] == kind]
            output.print(Text(kind, "bold underline"), build_key_value_table(listed), "")
        output.print("`cilx list NAME` prints a component's fields.", style="dim")
        return
    for entry in entries:
        output.print(Text.assemble((f"{entry['kind']} {entry['name']}", "bold"), f": {entry['summary']}"), "")
        rows = [
            [field["path"], field["default"], f"{field['description']} ({field['allowed']})"]
            for field in entry["fields"]
        ]
        output.print(
            build_table(["--set path", "Default", "Meaning"], rows, left=3) if rows else "It has no fields.", ""
        )
        if "reproductions" in entry:
            output.print(*map(Text, _describe_reproductions(entry["reproductions"])), "", sep="\n")


def _describe_reproductions(reproductions: list[dict[str, Any]]) -> list[str]:
    template = (
        "{verdict}: {method} on {data}, base {base}, {steps} steps{suffix}. "
        "{metric} {measured:.2f} against {published} ({source})."
    )
    return [
        template.format(
            **entry,
            verdict="Reproduced" if entry["reproduced"] else "Not reproduced",
            suffix=entry["settings"] and f", with {entry['settings']}",
        )
        for entry in reproductions
    ] or ["Not reproduced: cilx has no measurement under the settings of a published figure."]
