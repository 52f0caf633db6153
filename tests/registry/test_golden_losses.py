"""Every learner's losses and final scores on a fixed tiny run, against values stored in fixtures/golden/.

After an intended change to a method, rewrite its entry:
PYTHONPATH=tests python tests/registry/test_golden_losses.py LEARNER...
"""

import json
import sys

import pytest
import torch
from support import LEARNERS, ROOT, load_tiny_digits, make_tiny_config, run_training

from cilx.data.images import to_float

GOLDEN_DIRECTORY = ROOT / "tests" / "fixtures" / "golden"
# Low rates keep the rounding differences between CPUs from growing over the steps.
SETTINGS = {"recipe.base.lr": 0.001, "recipe.later.lr": 0.0001}
LEARNER_SETTINGS = {
    # Adam turns rounding noise in a zero gradient into a full step.
    "abd": {"method.generator_epochs": 1, "method.generator_steps": 1, "recipe.later.epochs": 1},
    **{name: {"recipe.later.lr": 1e-5} for name in ("il2a", "pass", "ssre")},
    # The KL has to rise above the rounding error of its own cancellation.
    "rad": {"recipe.later.lr": 0.02, "recipe.later.epochs": 1, "method.kl_scale": 1},
}
TOLERANCE = 0.01
"""Between torch 2.11 and 2.16 on SSE4.1, AVX2 and AVX-512 kernels, no series but RAD's KL differed by over 0.002."""


def measure_learner(learner, settings=None):
    data = load_tiny_digits()
    trainer = run_training(
        make_tiny_config(learner, SETTINGS | LEARNER_SETTINGS.get(learner, {}) | (settings or {})), data
    )
    with torch.no_grad():
        scores = trainer.model.eval().scores(to_float(torch.tensor(data.test.pixels[data.test.order[:2]])))
    return trainer.record.losses | {"scores": scores.flatten().tolist()}


def find_deviations(measured, expected, tolerance=TOLERANCE):
    """The names of the series that differ by more than `tolerance` times their largest magnitude."""
    assert measured.keys() == expected.keys()
    return [
        name
        for name, values in expected.items()
        if measured[name] != pytest.approx(values, rel=0, abs=tolerance * max(map(abs, values)) + 1e-6)
    ]


def get_golden_path(name):
    return GOLDEN_DIRECTORY / f"{name.replace('/', ',')}.json"


def read_golden_values(name):
    return json.loads(get_golden_path(name).read_text())


@pytest.mark.parametrize("learner", LEARNERS)
def test_losses_and_scores_equal_the_golden_values(learner):
    tolerance = 3 * TOLERANCE if learner == "rad" else TOLERANCE
    assert find_deviations(measure_learner(learner), read_golden_values(learner), tolerance) == []


def test_podnet_without_balanced_norm_keeps_its_batch_norm_statistics_in_the_balanced_stage():
    measured = measure_learner("podnet", {"method.balanced_norm": False})
    assert find_deviations(measured, read_golden_values("podnet/method.balanced_norm=false")) == []


def test_strata_with_the_settings_of_0_5_keeps_its_scores():
    learner = "strata/method.views=4/method.expansion=0/method.ridge=0.01"
    assert find_deviations(measure_learner(learner), read_golden_values(learner)) == []


def test_a_loss_weight_changed_by_two_percent_is_detected():
    measured = measure_learner("lwf", {"method.weight": 1.02})
    assert "later/distillation" in find_deviations(measured, read_golden_values("lwf"))


if __name__ == "__main__":
    for learner in sys.argv[1:] or LEARNERS:
        rounded = json.loads(json.dumps(measure_learner(learner)), parse_float=lambda text: float(f"{float(text):.7g}"))
        get_golden_path(learner).write_text(json.dumps(rounded) + "\n")
