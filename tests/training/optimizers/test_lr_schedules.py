"""Compare 20 updates of each schedule with the schedule in transformers, or with a formula."""

import math

import pytest
import torch
import transformers
from mindspore import Tensor, int32

from tests.helpers import tiny_config
from transformer import UserError
from transformer.config.lengths import Units
from transformer.training.optimizers.lr_schedules import build_schedule

UNITS = Units(updates_per_epoch=8, tokens_per_update=1000)


def fractions_of_peak(options, length=20):
    training = tiny_config(f"training.schedule={{{options}}}", "training.optimizer.lr=2").training
    schedule = build_schedule(training, UNITS, length)
    return [schedule(Tensor([done], int32)).asnumpy().item() for done in range(20)]


@pytest.mark.parametrize(
    ("options", "name", "arguments"),
    [
        ("name: constant_with_warmup, t_warmup: 4ba", "get_constant_schedule_with_warmup", {}),
        (
            "name: linear_decay_with_warmup, t_warmup: 0.2dur",
            "get_linear_schedule_with_warmup",
            {"num_training_steps": 20},
        ),
        (
            "name: cosine_with_warmup, t_warmup: 4000tok, alpha_f: 0.1",
            "get_cosine_with_min_lr_schedule_with_warmup",
            {"num_training_steps": 20, "min_lr_rate": 0.1},
        ),
        (
            "name: inv_sqrt_with_warmup, t_warmup: 0.5ep, t_scale: 3",
            "get_inverse_sqrt_schedule",
            {"timescale": 3},
        ),
        (
            "name: wsd, warmup: 20%, decay: 1ep, shape: sqrt, starts_at_zero: true",
            "get_wsd_schedule",
            {"num_training_steps": 20, "num_decay_steps": 8, "decay_type": "1-sqrt"},
        ),
    ],
)
def test_a_schedule_matches_transformers(options, name, arguments):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 1.0)
    reference = getattr(transformers.optimization, name)(optimizer, 4, **arguments)
    assert fractions_of_peak(options) == pytest.approx(
        list(map(reference.lr_lambdas[0], range(20))), abs=1e-6
    )


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ("name: constant, warmup: 0", lambda t: 1),
        ("warmup: 2", lambda t: min((t + 1) / 2, (20 - t) / 18)),
        ("warmup: 0, decay_fraction: 0.5", lambda t: min(1, (20 - t) / 10)),
        ("warmup: 40", lambda t: (t + 1) / 40),
        ("warmup: 0, end: 10, final: 0.2", lambda t: max(1 - 0.08 * t, 0.2)),
        ("name: cosine, warmup: 0", lambda t: (1 + math.cos(math.pi * t / 20)) / 2),
        ("name: warmup_hold_decay, warmup: 1", lambda t: min(1, (20 - t) / 4)),
        (
            "name: inverse_sqrt, warmup: 2, hold: 3, min_learning_rate: 0.9",
            lambda t: min((t + 1) / 2, max((2 / max(t - 2, 2)) ** 0.5, 0.45)),
        ),
        (
            "name: inv_sqrt_with_warmup, t_warmup: 0, t_scale: 5, t_cooldown: 5, "
            "alpha_f_decay: 0.2, alpha_f_cooldown: 0.1",
            lambda t: 0.2 + 0.8 * (5 / (5 + t)) ** 0.5 if t < 15 else 0.6 - 0.1 * (t - 15),
        ),
    ],
)
def test_a_schedule_matches_its_formula(options, formula):
    assert fractions_of_peak(options) == pytest.approx(list(map(formula, range(20))), abs=1e-6)


@pytest.mark.parametrize("length", ["-1", "1.5", "2dur", "101%", "3 weeks", "true", "[1]", "1e99"])
def test_an_invalid_length_gives_an_error_that_names_the_key(length):
    with pytest.raises(UserError, match=r"training\.schedule\.warmup should be"):
        tiny_config(f"training.schedule.warmup={length}")
