"""Checks of the dropout kernel that training uses.

Each check returns a description of its result, or raises Skipped or Mismatch.
"""

from __future__ import annotations

import numpy as np
from mindspore import Tensor, nn

from transformer.config.schema import Config
from transformer.doctor.report import Mismatch, Skipped
from transformer.model.layer_factory import LayerFactory
from transformer.runtime.backend import training_backend
from transformer.training.step.loss import TransformerNetworkWithLoss

_RATE = 0.25
_ROWS = 4
_LENGTH = 32
_WIDTH = 64


class _TwoDropouts(nn.Cell):
    """Apply two separate dropout layers to the same input, with new masks on each call.

    The second layer adds its result to a residual of zeros, as the end of a block does.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        model = config.model.model_copy(update={"dropout": _RATE})
        network = TransformerNetworkWithLoss(config.model_copy(update={"model": model}))
        layers = LayerFactory(
            network.transformer.spec, network.transformer.backend, config.seed, False
        )
        self.next_seeds = network.dropout_seeds
        self.first = layers.dropout(_RATE)
        self.second = layers.dropout(_RATE)
        self.set_train()

    def construct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        dropout_seed = self.next_seeds(_ROWS, _LENGTH, _LENGTH)[0]
        return self.first(x, dropout_seed), self.second.add_to_residual(x * 0, x, dropout_seed)


def check_native_dropout(config: Config) -> str:
    """Check the rate and scale of dropout, and that different layers and calls get new masks."""
    if training_backend(config).dropout != "native":
        raise Skipped("hashed dropout is in use")
    first, *others = _kept_masks(_TwoDropouts(config))
    dropped = 1 - float(first.mean())
    if abs(dropped - _RATE) > 0.03:
        raise Mismatch(f"dropout should drop {_RATE:.0%} of the values, but dropped {dropped:.0%}")
    if any((first == other).mean() > 0.7 for other in others):
        raise Mismatch("two dropout layers, or two calls of one layer, used the same mask")
    return f"a rate of {_RATE:.0%} dropped {dropped:.1%} of the values"


def check_hashed_dropout(config: Config) -> str:
    """Compare the masks of two layers in two updates with the masks that NumPy computes."""
    if training_backend(config).dropout != "hashed":
        raise Skipped("native dropout is in use")
    actual = _kept_masks(_TwoDropouts(config))
    expected = [_numpy_mask(config.seed, update, site) for update in (0, 1) for site in (0, 1)]
    if share := float(np.mean(np.array(actual) != np.array(expected))):
        raise Mismatch(
            f"{share:.1%} of the masks' values differ from NumPy's. The hash needs int32 products "
            "that wrap around, and exact comparisons of int32 values"
        )
    return f"{len(actual)} masks are equal to NumPy's"


def _kept_masks(graph: nn.Cell) -> list[np.ndarray]:
    """Call the graph twice, check the scale of the kept values, and return the four masks."""
    ones = Tensor(np.ones((_ROWS * _LENGTH, _WIDTH), np.float32))
    outputs = np.array([output.asnumpy() for _ in range(2) for output in graph(ones)])
    if not np.allclose(outputs[outputs != 0], 1 / (1 - _RATE)):
        raise Mismatch(f"dropout did not multiply the kept values by {1 / (1 - _RATE):.3f}")
    return list(outputs != 0)


def _numpy_mask(seed: int, update: int, site: int) -> np.ndarray:
    """Return the mask [rows * length, width] that hashed dropout must give on every device."""
    salt = _random_words(seed, 1)
    row_seeds = _mix(_mix(salt + np.uint32(update)) + np.arange(_ROWS, dtype=np.uint32))
    token_seeds = _mix(row_seeds[:, None] + np.arange(_LENGTH, dtype=np.uint32))
    products = token_seeds.reshape(-1, 1) * (_random_words([seed, site], _WIDTH) | np.uint32(1))
    return products.view(np.int32) >= round(_RATE * 2**32) - 2**31


def _mix(words: np.ndarray) -> np.ndarray:
    for _ in range(2):
        words = (words ^ (words >> 16)) * np.uint32(0x45D9F3B)
    return words ^ (words >> 16)


def _random_words(seed: int | list[int], count: int) -> np.ndarray:
    return np.random.RandomState(seed).randint(-(2**31), 2**31, count).astype(np.uint32)
