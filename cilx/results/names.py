"""Parsing a run's method name, which joins a method and its add-ons with "+"."""

import re


def split_method_name(name: str) -> list[str]:
    """Return the method, then its add-ons. A method's own name may end in "+", as in `efc+++clad`."""
    return [part.strip() for part in re.split(r"\+(?=\s*[^+\s])", name)]
