import numpy as np
import pytest
import torch
from mindspore import Tensor, int32, nn

from tests.helpers import assert_same_weights, tiny_config
from tests.reference import ReferenceMuon, ReferenceTransformer, reference_optimizers
from transformer.model.spec import ModelSpec
from transformer.model.transformer import Transformer
from transformer.runtime.backend import Backend
from transformer.training.optimizers.assembly import build_optimizer
from transformer.training.schedules import InverseSqrtSchedule, LinearSchedule


class Step(nn.Cell):
    def __init__(self, optimizer):
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer

    def construct(self, *gradients):
        return self.optimizer(gradients)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ("{name: adam, epsilon: 1e-3}", "fused"),
        ("{name: adamw, weight_decay: 0.3, betas: [0.8, 0.999]}", "stock"),
        ("{name: adamw, weight_decay: 0.3, betas: [0.8, 0.999]}", "fused"),
        ("{name: adamw, weight_decay: 0.3, epsilon: 1e-3}", "portable"),
        ("{name: muon}", "stock"),
        ("{name: muon}", "fused"),
    ],
)
def test_twenty_steps_match_pytorch(options, kernel):
    config = tiny_config(f"training.optimizer={options}")
    options, spec = config.training.optimizer, ModelSpec.from_config(config)
    model = Transformer(spec, Backend())
    schedule = InverseSqrtSchedule(options.learning_rate, warmup=5)
    step = Step(build_optimizer(model, schedule, options, kernel))
    reference = ReferenceTransformer(spec, model.export_weights())
    optimizers = reference_optimizers(reference, options)

    rng = np.random.RandomState(0)
    names = {id(weight): name for name, weight in model.named_weights().items()}
    for count in range(1, 21):
        gradients = {
            name: 0.01 * rng.randn(*weight.shape).astype(np.float32)
            for name, weight in model.named_weights().items()
        }
        step(*(Tensor(gradients[names[id(weight)]]) for weight in step.optimizer.parameters))
        for name, weight in reference.named_weights().items():
            weight.grad = torch.tensor(gradients[name])
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = options.learning_rate * min(count / 5, (5 / count) ** 0.5)
            optimizer.step()
    expected = {name: one.detach().numpy() for name, one in reference.named_weights().items()}
    assert_same_weights(model.export_weights(), expected, 5e-6)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs a PyTorch that has Muon")
def test_the_reference_muon_is_pytorchs_but_for_its_bf16():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.zeros(48, 32)) for _ in range(2))
    optimizers = [
        ReferenceMuon({"up.weight": ours}, 0.01, 0.1),
        torch.optim.Muon([theirs], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(20):
        ours.grad = theirs.grad = torch.randn(48, 32)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ((2, 1.0, 6), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ((0, 0.5, 6), [1, 1, 1, 1, 2 / 3, 1 / 3]),
        ((4, 1.0, 2), [0.25, 0.5]),
    ],
)
def test_the_linear_schedule_rises_holds_and_falls(schedule, rates):
    linear = LinearSchedule(1.0, *schedule)
    found = [linear(Tensor([applied], int32)).asnumpy().item() for applied in range(len(rates))]
    assert found == pytest.approx(rates)
