"""Compare the optimizers with PyTorch, and test their state, groups and moving average."""

import numpy as np
import pytest
import torch
from mindspore import Tensor, nn

from tests.helpers import (
    assert_same_weights,
    lay_out,
    packed_rows,
    random_pairs,
    tensors,
    tiny_config,
)
from tests.reference import ReferenceMuon, ReferenceTransformer, reference_optimizers
from transformer import UserError
from transformer.config.lengths import Units
from transformer.model.spec import ModelSpec
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend
from transformer.training.optimizers.lr_schedules import build_schedule
from transformer.training.optimizers.optimizer import build_optimizer
from transformer.training.step.train_step import TrainStep

SMALL = ["model={encoder_layers: 0, kv_heads: 1}"]
OUTLIERS = "weight_decay: 1e-3, delay: 3, outlier_threshold: 1.5"


class OptimizerStep(nn.Cell):
    """A model and its optimizer, which a test updates with gradients of its choice."""

    def __init__(self, config, kernel):
        super().__init__(auto_prefix=False)
        self.model = Transformer(ModelSpec.from_config(config), Backend())
        schedule = build_schedule(config.training, Units(1, 1), 20)
        self.optimizer = build_optimizer(self.model, schedule, config.training.optimizer, kernel)

    def construct(self, *gradients):
        return self.optimizer(gradients)

    def apply_gradients(self, gradients):
        self(*(Tensor(gradients[name]) for name in self.optimizer.names))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ("{name: adam, epsilon: 1e-3}", "fused"),
        ("{name: adamw, weight_decay: 0.3, betas: [0.8, 0.999]}", "stock"),
        ("{name: decoupled_adamw, weight_decay: 1e-3, lr: 0.002}", "fused"),
        ("{name: adamw, weight_decay: 0.3, epsilon: 1e-3}", "portable"),
        ("{name: muon}", "stock"),
        ("{name: muon}", "fused"),
        ("{name: adafactor, weight_decay: 0.1, learning_rate: 0.5}", "fused"),
        ("{name: decoupled_lionw, weight_decay: 1e-3}", "fused"),
        ("{name: decoupled_lionw_8b, weight_decay: 1e-3}", "fused"),
        (f"{{name: clip_lion, {OUTLIERS}}}", "fused"),
        (f"{{name: adalr_lion, {OUTLIERS}, timeout: 4, min_scale: 0.3}}", "fused"),
    ],
)
def test_twenty_steps_match_pytorch(options, kernel):
    schedule = "training.schedule={name: inverse_sqrt, warmup: 5}"
    config = tiny_config(f"training.optimizer={options}", schedule, "model.kv_heads=1")
    options = config.training.optimizer
    step = OptimizerStep(config, kernel)
    reference = ReferenceTransformer(step.model.spec, step.model.export_weights())
    optimizers = reference_optimizers(reference, options)

    rng = np.random.RandomState(0)
    for count in range(1, 21):
        gradients = {
            name: (0.01 * rng.choice([1, 1, 1, 6]) * rng.randn(*weight.shape)).astype(np.float32)
            for name, weight in step.model.named_weights().items()
        }
        step.apply_gradients(gradients)
        for name, weight in reference.named_weights().items():
            weight.grad = torch.tensor(gradients[name])
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = options.learning_rate * min(count / 5, (5 / count) ** 0.5)
            optimizer.step()
    actual = step.model.export_weights()
    for name, weight in reference.named_weights().items():
        differs = ~np.isclose(actual[name], weight.detach().numpy(), 2e-5, 5e-6)
        # In 8 bits, rounding may move a value to the next of 255 levels, and later flip a sign.
        allowed = differs.size // 500 if options.name == "lion_8bit" else 0
        assert differs.sum() <= allowed, name
    assert getattr(optimizers[0], "outliers", 0) > 20 or not hasattr(options, "delay")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["muon", "adafactor", "lionw", "lion_8bit", "clip_lion", "adalr_lion"]
)
def test_the_state_is_unchanged_by_an_overflow_and_resumes_exactly(name):
    outliers = [f"training.optimizer={{{OUTLIERS}}}"] if name.endswith("_lion") else []
    settings = [f"training.optimizer.name={name}", *outliers, "training.moving_average=0.7"]
    train_step = TrainStep(tiny_config(*SMALL, *settings, "training.schedule.warmup=2"), 1, 20)

    def run_updates(seeds):
        for seed in seeds:
            pairs = random_pairs(6, seed)
            train_step.update([tensors(lay_out(pairs, packed_rows(pairs), (4, 16)))])
        parts = train_step.state_dict().items()  # These arrays share the memory of the parameters.
        return {
            part: {name: array.copy() for name, array in arrays.items()} for part, arrays in parts
        }

    saved = run_updates(range(5))
    uninterrupted = run_updates(range(5, 10))
    overflowing = {**saved["model"], "decoder.norm.gamma": np.full(32, np.inf, np.float32)}
    train_step.load_state_dict({**saved, "model": overflowing})
    skipped = run_updates([5])
    assert train_step.cell.report().skipped == 1
    for part, expected in {**saved, "model": overflowing, "cell": skipped["cell"]}.items():
        assert_same_weights(skipped[part], expected)
    train_step.load_state_dict(saved)
    for part, actual in run_updates(range(5, 10)).items():
        assert_same_weights(actual, uninterrupted[part])
    peak = train_step.learning_rate() * 18 / 11
    train_step.schedule.set_length(102)  # A run with only a time limit does this too.
    run_updates([0])
    assert train_step.learning_rate() == pytest.approx(0.92 * peak)
    if name == "lion_8bit":
        bits = 8 * sum(array.nbytes for array in saved["optimizer"].values())
        assert bits < 9 * sum(array.size for array in saved["model"].values())


@pytest.mark.parametrize("kernel", ["fused", "stock"])
def test_group_options_apply_and_the_moving_average_matches_its_formula(kernel):
    groups = "[{match: '*embedding', lr: 0.02}, {match: [gamma, qkv], weight_decay: 5}]"
    optimizer = f"training.optimizer={{learning_rate: 0.01, weight_decay: 1, groups: {groups}}}"
    step = OptimizerStep(
        tiny_config(*SMALL, optimizer, "training.schedule={name: constant, warmup: 0}"), kernel
    )
    step.optimizer.add_moving_average(0.75, kernel)
    history = [step.model.export_weights()]
    for _ in range(6):  # With a constant gradient, Adam moves every value by the learning rate.
        step.apply_gradients({name: np.ones_like(weight) for name, weight in history[0].items()})
        history.append(step.model.export_weights())
    for name, before in history[0].items():
        rate = 0.02 if "embedding" in name else 0.01
        default_decay = 1 if before.ndim > 1 else 0
        decay = 5 if "gamma" in name or "qkv" in name else default_decay
        np.testing.assert_allclose(history[1][name], before * (1 - rate * decay) - rate, 0, 1e-6)
        average = np.mean([weights[name] for weights in history[1:5]], axis=0)
        for later in history[5:]:
            average = 0.75 * average + 0.25 * later[name]
        np.testing.assert_allclose(
            step.optimizer.named_averages()[name].asnumpy(), average, 0, 1e-6
        )


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs a PyTorch that has Muon")
def test_the_reference_muon_matches_pytorch_up_to_bf16_rounding():
    torch.manual_seed(0)
    reference_weight, pytorch_weight = (torch.nn.Parameter(torch.zeros(48, 32)) for _ in range(2))
    optimizers = [
        ReferenceMuon({"up.weight": reference_weight}, 0.01, 0.1),
        torch.optim.Muon([pytorch_weight], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(20):
        reference_weight.grad = pytorch_weight.grad = torch.randn(48, 32)
        for optimizer in optimizers:
            optimizer.step()
    assert (reference_weight - pytorch_weight).norm() < 0.02 * pytorch_weight.norm()


@pytest.mark.parametrize("name", ["lionw", "lion_8bit", "adafactor"])
def test_a_fused_step_is_refused_for_an_optimizer_that_has_none(name):
    config = tiny_config(f"training.optimizer={name}", "runtime.optimizer=fused")
    with pytest.raises(UserError, match=f"{name} has no fused step"):
        TrainStep(config, 1, 20)
