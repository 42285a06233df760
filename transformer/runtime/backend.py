"""The compute type and the kernels that a model gets on the chip at hand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import mindspore as ms

from transformer.config.ignored_keys import check_optimizer_kernel
from transformer.config.schema import Config
from transformer.config.sections.model import ModelConfig
from transformer.runtime import cpu_library
from transformer.runtime.chips import Chip
from transformer.runtime.device import current_chip
from transformer.utils.errors import UserError

_DTYPES = {"fp32": ms.float32, "fp16": ms.float16, "bf16": ms.bfloat16}

FLASH_MAX_HEAD_SIZE = 512
FLASH_MAX_HEADS = 256
FLASH_MAX_ROWS = 2048


@dataclass(frozen=True)
class Backend:
    """The defaults are the portable kernels, which run on every device and in exports.

    "fused" is our C++, and "cpu" is MindSpore's own operators in the forms that suit a CPU.
    """

    precision: str = "fp32"
    attention: str = "portable"  # portable | flash | fused
    norm: str = "portable"  # portable | cpu | fused | ascend
    dropout: str = "hashed"  # hashed | native
    loss: str = "portable"  # portable | cpu | fused
    loss_chunk: int = 512  # tokens whose logits exist at a time
    vocabulary_multiple: int = 1
    broadcasts_masks: bool = True
    has_fp32_matmul: bool = True
    is_fused: bool = False  # matmuls, activations and dropout
    has_bf16_products: bool = False  # in the fused projections and loss

    @property
    def dtype(self) -> Any:
        return _DTYPES[self.precision]


def inference_backend(precision: str = "auto") -> Backend:
    chip = current_chip()
    return Backend(
        chip.resolve_precision(precision),
        vocabulary_multiple=_alignment(chip),
        has_fp32_matmul="fp32" in chip.precisions,
    )


def training_backend(config: Config) -> Backend:
    chip, runtime = current_chip(), config.runtime
    precision = chip.resolve_precision(config.training.precision)
    flash_obstacle = _flash_obstacle(chip, precision, config.model)
    is_fused = uses_cpu_kernels(config)
    has_norm = is_fused or config.model.norm in chip.fused_norms
    norm_obstacle = None if has_norm else f"{chip.title} has no fused {config.model.norm} norm"
    native_obstacle = None if chip.is_ascend else "only an NPU has it"
    if runtime.deterministic:
        native_obstacle = "runtime.deterministic needs dropout that replays"
    if config.training.r_drop:
        native_obstacle = "training.r_drop needs the hashed one"
    if config.training.recompute:
        native_obstacle = "training.recompute needs dropout that replays"
    on_cpu = "fused" if is_fused else "cpu"
    fused_norm = "ascend" if chip.is_ascend else on_cpu
    attention = "fused" if is_fused and runtime.attention == "auto" else "portable"
    return Backend(
        precision=precision,
        attention="flash" if _use(config, "attention", "flash", flash_obstacle) else attention,
        norm=fused_norm if _use(config, "norm", "fused", norm_obstacle) else "portable",
        dropout="native" if _use(config, "dropout", "native", native_obstacle) else "hashed",
        loss=on_cpu if chip.name == "cpu" and precision == "fp32" else "portable",
        loss_chunk=runtime.loss_chunk or (512 if chip.name == "cpu" else 2048),
        vocabulary_multiple=_alignment(chip),
        broadcasts_masks=chip.name != "cpu",
        has_fp32_matmul="fp32" in chip.precisions,
        is_fused=is_fused,
        has_bf16_products=_use(config, "cpu_products", "bf16", _bf16_obstacle(is_fused)),
    )


def uses_cpu_kernels(config: Config) -> bool:
    if config.runtime.cpu_kernels == "portable":
        return False
    chip = current_chip()
    is_for_them = chip.name == "cpu" and chip.resolve_precision(config.training.precision) == "fp32"
    obstacle = cpu_library.unavailable_reason() if is_for_them else "they are for fp32 on a CPU"
    return _use(config, "cpu_kernels", "fused", obstacle)


def max_rows_per_batch(config: Config) -> int | None:
    passes = 2 if config.training.r_drop else 1
    return FLASH_MAX_ROWS // passes if training_backend(config).attention == "flash" else None


def optimizer_kernel(config: Config) -> str:
    """portable, stock (MindSpore's fused Adam step) or fused (our C++)."""
    check_optimizer_kernel(config)
    chip = current_chip()
    obstacle = None if chip.has_fused_optimizer else f"{chip.title} is not known to have it"
    if not _use(config, "optimizer", "fused", obstacle):
        return "portable"
    return "fused" if uses_cpu_kernels(config) else "stock"


def widest_matmul_dtype() -> Any:
    return ms.float32 if "fp32" in current_chip().precisions else ms.float16


def _use(config: Config, key: str, fast: str, obstacle: str | None) -> bool:
    setting = getattr(config.runtime, key)
    if setting == fast and obstacle:
        raise UserError(f"runtime.{key} is {fast}, but {obstacle}. Set it to auto.")
    return setting in (fast, "auto") and not obstacle


def _flash_obstacle(chip: Chip, precision: str, model: ModelConfig) -> str | None:
    if not chip.has_flash_attention:
        return f"{chip.title} has no flash attention"
    if precision == "fp32":
        return "it needs fp16 or bf16"
    if model.head_size % 16 or model.head_size > FLASH_MAX_HEAD_SIZE:
        return f"it needs a head size that is a multiple of 16, up to {FLASH_MAX_HEAD_SIZE}"
    if model.heads > FLASH_MAX_HEADS:
        return f"it takes at most {FLASH_MAX_HEADS} heads"
    if model.biases_attention:
        return f"{model.positions} positions need the portable attention"
    if model.attention_dropout:
        # The operator wants a packed drop mask from its caller, in an undocumented bit order.
        return "model.attention_dropout needs the portable attention"
    return None


def _bf16_obstacle(is_fused: bool) -> str | None:
    if not is_fused:
        return "it needs the C++ operators, which are for fp32 on a CPU"
    if not cpu_library.library().has_bf16:
        return "it needs a processor with AVX-512 BF16, and MindSpore's oneDNN"
    return None


def _alignment(chip: Chip) -> int:
    return 16 if chip.is_ascend else 1
