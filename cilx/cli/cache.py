"""`cilx cache`"""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from cilx.cli.console import JsonFlag, create_console, print_json


def cache(
    prune: Annotated[
        bool, Option("--prune", help="Delete packed images, features and finished base and reference models.")
    ] = False,
    keep_models: Annotated[bool, Option("--keep-models", help="With --prune, keep the models.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List what cilx has stored. Pruning keeps downloads, and all that an unfinished run needs to resume."""
    from cilx.cache.paths import format_size, get_cache_directory
    from cilx.cache.pruning import list_cache_items, remove_cache_item
    from cilx.report.terminal import build_table

    items = list_cache_items()
    kinds = ("packed images", "features", *(() if keep_models else ("model",))) if prune else ()
    removed = [item for item in items if item.kind in kinds and remove_cache_item(item)]
    if as_json:
        print_json([asdict(item) | {"path": str(item.path), "removed": item in removed} for item in items])
        return
    output, kept = create_console(), [item for item in items if item not in removed]
    if kept:
        output.print(
            build_table(["Kind", "Name", "Size"], ([i.kind, i.path.name, format_size(i.size)] for i in kept), left=2)
        )
    output.print(f"{format_size(sum(item.size for item in kept))} in {get_cache_directory()}", soft_wrap=True)
    if prune:
        output.print(f"Freed {format_size(sum(item.size for item in removed))}.")
