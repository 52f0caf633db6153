"""How classes are ordered and split into tasks."""

from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
from pydantic import Field

from cilx.errors import UserError, format_truncated_list, make_unknown_name_error
from cilx.specs import Component, ComponentSpec, Listed


class Protocol(Component):
    class Spec(ComponentSpec):
        order_seed: int = Field(1993, ge=0, lt=2**32, description="Seed of the class order")
        order: Listed[str] | None = Field(
            None, description="Every class in learning order, by name or by position among the sorted names"
        )

    sample_seed = 0
    """Decides which images `limit_train_counts` keeps."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def sizes(self, classes: int) -> list[int]:
        """The number of classes in each task, the base task first."""
        raise NotImplementedError

    def limit_train_counts(self, counts: list[int]) -> list[int]:
        """How many of each class's `counts` training images are used. Both lists are in learning order."""
        return counts

    @property
    def notes(self) -> list[str]:
        """Labels that keep runs on a part of the training images apart from the others."""
        return []

    def split(self, class_names: list[str]) -> list[list[int]]:
        """Each task's classes, as positions in the sorted `class_names`."""
        order = self._order(class_names)
        return [order[start:end] for start, end in pairwise([0, *accumulate(self.sizes(len(order)))])]

    def _order(self, names: list[str]) -> list[int]:
        order = self.spec.order
        if order is None:
            # The legacy generator: it is the one behind the literature's "seed 1993".
            return np.random.RandomState(self.spec.order_seed).permutation(len(names)).tolist()
        positions = {str(position): position for position in range(len(names))}
        if not positions.keys() >= set(order) or set(order) <= set(names):
            positions = {name: position for position, name in enumerate(names)}
        for name in order:
            if name not in positions:
                raise make_unknown_name_error("class in protocol.order", name, names)
        if repeated := [name for name, count in Counter(order).items() if count > 1]:
            raise UserError(f"protocol.order repeats {format_truncated_list(repeated)}. List each class once.")
        if missing := [name for name in positions if name not in order]:
            raise UserError(f"protocol.order lacks {format_truncated_list(missing)}. List all {len(names)} classes.")
        return [positions[name] for name in order]
