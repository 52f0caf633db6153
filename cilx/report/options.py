"""What a comparison shows, and how its tables are laid out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

from cilx.errors import UserError

# `cilx --help` imports this module, and must not import Pydantic.
if TYPE_CHECKING:
    from cilx.report.columns import Column


class Layout(StrEnum):
    AUTO = "auto"
    METHODS = "methods"
    ABLATION = "ablation"
    ADDONS = "addons"


@dataclass(frozen=True)
class ReportOptions:
    """The flags of `cilx compare` that do not select runs."""

    columns: "tuple[Column, ...] | None" = None
    """None for the number of runs and those default columns that have a value."""
    baseline: str | None = None
    labels: Sequence[str] = ()
    """Each is `NAME=TEXT`."""
    method_order: Sequence[str] = ()
    dataset_order: Sequence[str] = ()
    sweep: str | None = None
    """The experiment file whose labels and order of methods apply."""
    layout: Layout = Layout.AUTO
    side_by_side: bool | None = None
    """None for the format's default."""
    digits: int = 1
    deviation: bool = True
    bare: bool = False
    caption: str | None = None
    latex_label: str | None = None

    def __post_init__(self) -> None:
        if self.latex_label is not None and not re.fullmatch(r"[A-Za-z0-9:._-]+", self.latex_label):
            raise UserError(
                f"--latex-label takes letters, digits and : . _ -, as in tab:main, not '{self.latex_label}'."
            )
