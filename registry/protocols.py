"""Ways to split classes into tasks."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from cilx import catalog
from cilx.data.protocol import Protocol
from cilx.errors import UserError
from cilx.specs import Listed

_MAX_DEFAULT_STEPS = 10


@catalog.protocol("steps")
class Steps(Protocol):
    """A base task, then steps of equal size. The default protocol."""

    class Spec(Protocol.Spec):
        base: int | None = Field(
            None, ge=0, description="Classes in the base task; by default half. With 0, `steps` equal tasks"
        )
        steps: int | None = Field(
            None, ge=0, description="Tasks after the base task; by default the most, up to 10, that divide"
        )

    spec: Spec

    def sizes(self, classes: int) -> list[int]:
        base, steps = self.spec.base, self.spec.steps
        if base is None:
            base = classes if steps == 0 else (classes + 1) // 2
        if base > classes:
            raise UserError(f"--base {base} is more than the {classes} classes of the data set.")
        rest = classes - base
        fitting = [count for count in range(1, rest + 1) if rest % count == 0] or [0]
        if steps is None:
            steps = max(count for count in fitting if count <= _MAX_DEFAULT_STEPS)
        if steps not in fitting:
            raise UserError(
                f"The {rest} classes after a base of {base} do not divide into {steps} steps. "
                f"Nearest splits: {', '.join(_find_nearest_splits(classes, base, steps, fitting))}."
            )
        return [base] * (base > 0) + [rest // steps for _ in range(steps)]


def _find_nearest_splits(classes: int, base: int, steps: int, fitting_steps: list[int]) -> list[str]:
    fitting_bases = list(range(classes - steps, 0, -steps))[::-1] if steps else [classes]
    splits = [(base, near) for near in _find_neighbours(fitting_steps, steps)]
    splits += [(near, steps) for near in _find_neighbours(fitting_bases, base)]
    return [f"--base {base} --steps {steps}" for base, steps in splits]


def _find_neighbours(ascending: list[int], value: int) -> list[int]:
    return [item for item in ascending if item < value][-1:] + [item for item in ascending if item > value][:1]


@catalog.protocol("sizes")
class Sizes(Protocol):
    """Tasks of any sizes: --set protocol.name=sizes --set protocol.sizes=3,3,2,2."""

    class Spec(Protocol.Spec):
        sizes: Listed[Annotated[int, Field(ge=1)]] = Field(description="Classes in each task, the base task first")

    spec: Spec

    def sizes(self, classes: int) -> list[int]:
        if sum(self.spec.sizes) != classes:
            raise UserError(f"protocol.sizes add up to {sum(self.spec.sizes)}, and the data set has {classes} classes.")
        return list(self.spec.sizes)


class SampledSteps(Steps):
    """`Steps` on a part of each class's training images. The test images are all used."""

    class Spec(Steps.Spec):
        sample_seed: int = Field(0, ge=0, lt=2**32, description="Seed of the choice of training images")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.sample_seed = spec.sample_seed


@catalog.protocol("few-shot")
class FewShot(SampledSteps):
    """A full base task, then steps of `ways` classes with `shots` training images each."""

    class Spec(SampledSteps.Spec):
        ways: int | None = Field(None, ge=1, description="Classes per step, in place of steps")
        shots: int = Field(5, ge=1, description="Training images per class after the base task")

    spec: Spec

    def sizes(self, classes: int) -> list[int]:
        base, steps, ways = self.spec.base, self.spec.steps, self.spec.ways
        if base == 0:
            raise UserError("The few-shot protocol needs a base task. Pass --base 1 or more.")
        if ways is None:
            return super().sizes(classes)
        if base is None:
            base = classes - ways * (max(1, classes // 2 // ways) if steps is None else steps)
        step_count, remainder = divmod(classes - base, ways)
        if remainder or not 0 < base <= classes or steps not in (None, step_count):
            raise UserError(
                f"{classes} classes are not a base of {base} and {'whole' if steps is None else steps} steps of "
                f"protocol.ways={ways}. Change --base, --steps or protocol.ways."
            )
        return [base] + [ways] * step_count

    def limit_train_counts(self, counts: list[int]) -> list[int]:
        base, shots = self.sizes(len(counts))[0], self.spec.shots
        if (smallest := min(counts[base:], default=shots)) < shots:
            raise UserError(f"protocol.shots={shots}, but a class has {smallest} training images. Decrease it.")
        return counts[:base] + [shots] * (len(counts) - base)

    @property
    def notes(self) -> list[str]:
        return [f"{self.spec.shots}-shot"]


@catalog.protocol("long-tailed")
class LongTailed(SampledSteps):
    """Training images per class decay exponentially, from the largest class's count to 1/`imbalance` of it."""

    class Spec(SampledSteps.Spec):
        imbalance: float = Field(100, ge=1, description="Images of the largest class, over those of the smallest")
        tail: Literal["ordered", "shuffled"] = Field(
            "shuffled", description="ordered: each class is rarer than the one before; shuffled: in any task"
        )

    spec: Spec

    def limit_train_counts(self, counts: list[int]) -> list[int]:
        ranks = np.arange(len(counts))
        if self.spec.tail == "shuffled":
            ranks = np.random.RandomState(self.sample_seed).permutation(ranks)
        # The offset keeps 500 / 100 from rounding down to 4.
        limits = max(counts) * self.spec.imbalance ** (-ranks / max(len(counts) - 1, 1)) + 1e-9
        return limits.astype(int).clip(1, counts).tolist()

    @property
    def notes(self) -> list[str]:
        return [f"long-tailed 1:{self.spec.imbalance:g}, {self.spec.tail}"]
