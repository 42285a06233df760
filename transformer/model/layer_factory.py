"""The small pieces that layers are made of, and their first weights."""

from __future__ import annotations

from collections.abc import Callable

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from transformer.kernels import cpu_operators
from transformer.kernels.activation import FusedActivation, PortableActivation
from transformer.kernels.attention import FlashAttention, FusedAttention, PortableAttention
from transformer.kernels.basic_ops import cast, matmul_nt
from transformer.kernels.dropout import DropoutSites
from transformer.kernels.norm import Norm
from transformer.kernels.rotary import FusedRotation, PortableRotation
from transformer.model.spec import ModelSpec
from transformer.runtime.backend import Backend

_HEADROOM = 256.0


class Linear(nn.Cell):
    """A matmul in the compute type over fp32 weights: [N, inputs] to [N, outputs].

    `blocks` are the rows of the separate matrices, such as Q, K and V, that the weight stacks. The
    input or result of one that `is_wide` may be too large for fp16.
    """

    def __init__(
        self,
        weight: Parameter,
        has_bias: bool,
        blocks: tuple[int, ...],
        backend: Backend,
        is_wide: bool,
    ) -> None:
        super().__init__()
        self.blocks, self.has_bias, self.adapter_scale = blocks, has_bias, 0.0
        self.dtype = ms.float32 if is_wide and backend.has_fp32_matmul else backend.dtype
        # A chip that multiplies only in fp16 gets room by scaling down before and up after.
        self.needs_headroom = is_wide and not backend.has_fp32_matmul
        self.weight, self.is_fused = weight, backend.is_fused
        self._in_bf16 = backend.has_bf16_products
        if self.is_fused:
            self.product = self.adapter_product = cpu_operators.linear(self._in_bf16)
        if has_bias:
            self.add_bias = ops.BiasAdd()
            self.bias = Parameter(Tensor(np.zeros(weight.shape[0], np.float32)), name="bias")

    def add_adapter(self, rank: int, scale: float, rng: np.random.RandomState) -> None:
        """LoRA: the weight counts as `weight + scale * lora_b @ lora_a`, at first unchanged."""
        outputs, inputs = self.weight.shape
        down = rng.uniform(-(inputs**-0.5), inputs**-0.5, (rank, inputs))
        self.lora_a = Parameter(Tensor(down.astype(np.float32)), name=self._name("lora_a"))
        self.lora_b = Parameter(
            Tensor(np.zeros((outputs, rank), np.float32)), name=self._name("lora_b")
        )
        self.adapter_scale = scale

    def skip_weight_gradient(self) -> None:
        """The fused operator would compute it along with the input's, even for a frozen weight."""
        if self.is_fused:
            self.product = cpu_operators.frozen_linear(self._in_bf16)

    def construct(self, x: Tensor) -> Tensor:
        if self.is_fused:
            y = self.product(x, self.weight, self.bias if self.has_bias else cpu_operators.ABSENT)
            if self.adapter_scale:
                low = (
                    self.adapter_product(x, self.lora_a, cpu_operators.ABSENT) * self.adapter_scale
                )
                y = y + self.adapter_product(low, self.lora_b, cpu_operators.ABSENT)
            return y
        x = cast(x * (1.0 / _HEADROOM) if self.needs_headroom else x, self.dtype)
        y = matmul_nt(x, cast(self.weight, self.dtype))
        if self.adapter_scale:
            low = matmul_nt(x, cast(self.lora_a, self.dtype)) * self.adapter_scale
            y = y + matmul_nt(low, cast(self.lora_b, self.dtype))
        if self.needs_headroom:
            y = cast(y, ms.float32) * _HEADROOM
        return self.add_bias(y, cast(self.bias, y.dtype)) if self.has_bias else y

    def _name(self, own: str) -> str:
        return str(self.weight.name).removesuffix("weight") + own


class LayerFactory:
    """Makes the pieces of one model. Weights come from the seed alone, so ranks start alike.

    With `is_blank`, matrices take no memory until they are loaded.
    """

    def __init__(
        self, spec: ModelSpec, backend: Backend, seed: int, one_hot_embeddings: bool, is_blank: bool
    ) -> None:
        self.spec, self.backend, self.one_hot_embeddings = spec, backend, one_hot_embeddings
        self.heads = spec.attention_heads
        self._sites = DropoutSites(backend.dropout, seed)
        self.has_wide_outputs = spec.wide_outputs and backend.precision == "fp16"
        self._rng, self._is_blank = np.random.RandomState(seed), is_blank

    def linear(
        self, inputs: int, outputs: int | tuple[int, ...], has_bias: bool, ends_block: bool = False
    ) -> Linear:
        blocks = outputs if isinstance(outputs, tuple) else (outputs,)
        bound, shape = inputs**-0.5, (sum(blocks), inputs)
        weight = self._weight("weight", shape, lambda: self._rng.uniform(-bound, bound, shape))
        return Linear(weight, has_bias, blocks, self.backend, ends_block and self.has_wide_outputs)

    def table(self, name: str, rows: int, columns: int | None = None) -> Parameter:
        spread, shape = self.spec.hidden_size**-0.5, (rows, columns or self.spec.hidden_size)
        return self._weight(name, shape, lambda: self._rng.normal(0.0, spread, shape))

    def norm(self) -> Norm:
        spec = self.spec
        dtype = self.backend.dtype if spec.low_precision_norm else ms.float32
        return Norm(spec.hidden_size, spec.norm, spec.norm_epsilon, self.backend.norm, dtype)

    def rotation(self) -> nn.Cell:
        return (FusedRotation if self.backend.is_fused else PortableRotation)(self.heads)

    def dropout(self, rate: float) -> nn.Cell:
        return self._sites.new(rate, self.backend.is_fused)

    def activation(self) -> nn.Cell:
        kernel = FusedActivation if self.backend.is_fused else PortableActivation
        return kernel(self.spec.activation)

    def attention(self) -> nn.Cell:
        dropout = self._sites.new(self.spec.attention_dropout)
        if self.backend.attention == "flash":
            return FlashAttention(self.heads)
        if self.backend.attention == "fused":
            return FusedAttention(self.heads, dropout)
        mask_heads = 1 if self.backend.broadcasts_masks else self.spec.heads
        return PortableAttention(self.heads, dropout, mask_heads)

    def _weight(
        self, name: str, shape: tuple[int, int], draw: Callable[[], np.ndarray]
    ) -> Parameter:
        if self._is_blank:
            return Parameter(initializer("zeros", shape, ms.float32), name=name)
        return Parameter(Tensor(draw().astype(np.float32)), name=name)
