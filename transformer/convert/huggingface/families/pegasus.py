"""The adapter for Pegasus. Its config keys and weight names are those in `bart.py`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from transformer.convert.huggingface.families.bart import BartLike
from transformer.convert.huggingface.families.base import CLASSIC_LAYERS, ExtraTensor
from transformer.model.positions import sinusoids
from transformer.model.spec import ModelSpec
from transformer.text.tokenizers.base import Tokenizer


class Pegasus(BartLike):
    """Pegasus has layer norms before each block and sinusoidal positions.

    mindseq's default model has the same architecture, so it is exported as Pegasus.
    """

    model_type = "pegasus"
    architecture = "PegasusForConditionalGeneration"

    preset: ClassVar = {
        **CLASSIC_LAYERS,
        "norm_position": "pre",
        "norm_epsilon": 1e-5,
        "embedding_norm": False,
        "positions": "sinusoidal",
    }

    def pad_id(self, target_tokenizer: Tokenizer) -> int | None:
        """Return the start id, because CTranslate2 starts Pegasus's decoder with the padding id."""
        return target_tokenizer.bos_id

    def extra_tensors(
        self, spec: ModelSpec, weights: Mapping[str, np.ndarray]
    ) -> dict[str, ExtraTensor]:
        """transformers expects Pegasus's sinusoidal positions to be in the file."""
        shape = (spec.max_positions, spec.hidden_size)
        positions = ExtraTensor(shape, lambda: sinusoids(*shape))
        return {
            **super().extra_tensors(spec, weights),
            "encoder.embed_positions.weight": positions,
            "decoder.embed_positions.weight": positions,
        }
