"""A comparison as LaTeX floats. They need the packages booktabs and graphicx."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import accumulate

from cilx.report.compare import Comparison
from cilx.report.grid import TICK, Entry, Grid, Heading, Span
from cilx.report.main_table import build_main_grid, is_side_by_side, list_table_groups
from cilx.report.supplements import build_supplementary_grids
from cilx.report.tables import MISSING

_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # At the start of a row, the preceding \\ would take these as its arguments.
    **{character: f"{{{character}}}" for character in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # The default font has no straight quote, but its typewriter face does.
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "\N{MINUS SIGN}": "$-$",
    "\N{LESS-THAN OR EQUAL TO}": r"$\leq$",
    "\N{GREATER-THAN OR EQUAL TO}": r"$\geq$",
    TICK: r"\checkmark{}",
}
_GREEK_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
"""The others look like Latin letters, and have no command."""
_RANK_COMMANDS = ("textbf", "underline")
_ARROWS = {None: "", True: r" ($\uparrow$)", False: r" ($\downarrow$)"}


def render_latex(comparison: Comparison) -> str:
    options, lines = comparison.options, list[str]()
    side_by_side = is_side_by_side(options, True)
    for index, tables in enumerate(list_table_groups(comparison, side_by_side)):
        grid = build_main_grid(comparison, tables, side_by_side)
        title = options.caption or grid.title
        label = options.latex_label and options.latex_label + f"-{index + 1}" * bool(index)
        lines += _format_float(grid, title, label, [] if options.bare else grid.notes)
        for extra in build_supplementary_grids(comparison, tables):
            lines += _format_float(extra, f"{grid.title}. {extra.title}", None, [])
    return "".join(f"{line}\n" for line in lines)


def escape_latex(text: str) -> str:
    escaped = "".join(_REPLACEMENTS.get(character) or _replace_greek(character) for character in " ".join(text.split()))
    return re.sub(r"-(?=-)", "-{}", escaped)


def _replace_greek(character: str) -> str:
    """pdfLaTeX has no Greek letters outside mathematics."""
    match = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if not match:
        return character
    name = match[2].replace("LAMDA", "LAMBDA").capitalize()
    if match[1] == "SMALL":
        return "o" if name == "Omicron" else f"$\\{name.lower()}$"
    return f"$\\{name}$" if name in _GREEK_CAPITALS.split() else character


def _format_float(grid: Grid, title: str, label: str | None, notes: list[str]) -> Iterator[str]:
    caption = f"{title.rstrip().removesuffix('.')}. {grid.format_legend('in bold', 'underlined')}"
    stub_count = grid.text_column_count
    alignments = [
        "r" if index >= stub_count else "c" if heading.groups else "l" for index, heading in enumerate(grid.headings)
    ]
    yield from (r"\begin{table}", r"\centering", rf"\caption{{{escape_latex(caption)}}}")
    if label:
        yield rf"\label{{{label}}}"
    yield r"\smallskip"
    if any(TICK in entry.text for row in grid.rows for entry in row):
        yield r"\providecommand{\checkmark}{$\surd$}"
    # Shrinks a table that is wider than the page, and leaves any other as it is.
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield from (rf"\begin{{tabular}}{{{''.join(alignments)}}}", r"\toprule")
    for spans in grid.build_group_rows():
        yield from _format_group_row(spans)
    yield from (_join_row(list(map(_format_heading, grid.headings))), r"\midrule")
    gain_templates = grid.list_longest_gains()
    for row in grid.rows:
        numbers = map(_format_entry, row[stub_count:], gain_templates[stub_count:])
        yield _join_row([*(escape_latex(entry.text) for entry in row[:stub_count]), *numbers])
    yield from (r"\bottomrule", r"\end{tabular}}")
    if notes:
        yield r"\par\smallskip{\footnotesize\raggedright"
        yield from (rf"{escape_latex(note)}\par" for note in notes)
        yield "}"
    yield r"\end{table}"


def _format_group_row(spans: list[Span]) -> Iterator[str]:
    yield _join_row([rf"\multicolumn{{{width}}}{{c}}{{{escape_latex(text)}}}" for text, width in spans])
    ends = accumulate(span.width for span in spans)
    yield "".join(
        rf"\cmidrule(lr){{{end - span.width + 1}-{end}}}" for span, end in zip(spans, ends, strict=True) if span.text
    )


def _format_heading(heading: Heading) -> str:
    text = escape_latex(heading.text) + _ARROWS[heading.higher_is_better]
    return rf"\multicolumn{{1}}{{c}}{{{text}}}" if heading.groups else text


def _format_entry(entry: Entry, gain_template: str) -> str:
    text = re.sub(r"-(?=\d)", "$-$", entry.text).replace("±", r"\,$\pm$\,").replace("<", "$<$")
    text = "--" if text == MISSING else text
    if entry.rank is not None:
        text = rf"\{_RANK_COMMANDS[entry.rank]}{{{text}}}"
    if entry.gain:
        return rf"{text}$_{{\mathbf{{{entry.gain}}}}}$"
    return rf"{text}\phantom{{$_{{\mathbf{{{gain_template}}}}}$}}" if gain_template else text


def _join_row(texts: list[str]) -> str:
    return " & ".join(texts) + r" \\"
