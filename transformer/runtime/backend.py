"""Chooses the compute type and the kernels for a model on the current chip."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

import mindspore as ms

from transformer.config.ignored_keys import check_optimizer_kernel
from transformer.config.schema import Config, ParallelConfig
from transformer.config.sections.model import ModelConfig
from transformer.runtime import cpu_library
from transformer.runtime.chips import CHIPS, Chip
from transformer.runtime.device import current_chip, job_position
from transformer.runtime.rank_layout import (
    RankLayout,
    check_tensor_divides_model,
    check_tensor_divides_ranks,
)
from transformer.utils.errors import UserError

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": ms.float32, "fp16": ms.float16, "bf16": ms.bfloat16}

_SINGLE_RANK = RankLayout()

FLASH_MAX_HEAD_SIZE = 512
FLASH_MAX_HEADS = 256
FLASH_MAX_ROWS = 2048


@dataclass(frozen=True)
class Backend:
    """The compute type and the kernels that a model uses.

    The defaults are the portable kernels, which run on every device and in exports. The value
    "fused" means the C++ operators for a CPU.
    """

    precision: str = "fp32"
    attention: str = "portable"  # portable | flash | fused
    norm: str = "portable"  # portable | fused | ascend
    dropout: str = "hashed"  # hashed | native
    loss: str = "portable"  # portable | fused
    loss_chunk: int = 512  # the number of tokens whose logits are in memory at a time
    vocabulary_multiple: int = 1  # The output table is padded to a multiple of this many rows.
    recomputes_layers: bool = False  # True if the backward pass runs each layer again
    recomputes_dropout: bool = True  # If False, `training.recompute` keeps the dropout masks.
    has_fp32_matmul: bool = True
    is_fused: bool = False  # True if matmuls, activations and dropout use the C++ operators
    cpu_products: str = "fp32"  # the type to which the C++ projections and loss round their factors
    # True if graphs should use the `mint` operators that reach aclnn, CANN's present interface.
    # Several portable operators reach only its legacy interface, aclop, which is slower to launch.
    uses_aclnn: bool = False
    # "weight_only" or "w8a8" if the matmul weights are int8, which needs a `NarrowTransformer`.
    # `precision` is then the type of the activations between the matmuls.
    quantization: str | None = None
    int8_kernel: str = "portable"  # portable | ascend
    layout: RankLayout = _SINGLE_RANK  # how the ranks split the model

    @property
    def dtype(self) -> Any:
        return _DTYPES[self.precision]


def inference_backend(precision: str = "auto") -> Backend:
    """Return the backend for exports, on which `decoding_backend` builds.

    With "int8", the matmuls use the chip's best int8 operator. The other kernels are portable.
    """
    chip = current_chip()
    quantization = None
    if precision == "int8":
        # Without an integer matmul, rounding the activations would only lose accuracy.
        quantization = chip.int8_matmuls[0] if chip.int8_matmuls else "weight_only"
    return Backend(
        chip.resolve_precision(precision),
        vocabulary_multiple=_alignment(chip),
        has_fp32_matmul="fp32" in chip.precisions,
        quantization=quantization,
        int8_kernel="ascend" if quantization in chip.int8_matmuls else "portable",
    )


def decoding_backend(model: ModelConfig, precision: str = "auto") -> Backend:
    """Return the fastest backend for translating and scoring with a model on the current chip."""
    chip = current_chip()
    backend = inference_backend(precision)
    if not (chip.is_ascend and chip.name in CHIPS) or cpu_library.wants_portable_kernels():
        return backend
    return replace(
        backend,
        attention="portable" if _flash_obstacle(chip, backend.precision, model) else "flash",
        norm="ascend" if model.norm in chip.fused_norms else "portable",
        uses_aclnn=True,
    )


def training_backend(config: Config) -> Backend:
    """Return the fastest backend that the current chip and the `runtime` settings allow."""
    chip = current_chip()
    precision = chip.resolve_precision(config.training.precision)
    is_fused = uses_cpu_kernels(config)
    if _should_use(config, "attention", "flash", _flash_training_obstacle(chip, precision, config)):
        attention = "flash"
    elif is_fused and config.runtime.attention == "auto":
        attention = "fused"
    else:
        attention = "portable"
    norm = _norm_kernel(config, chip, is_fused)
    # `auto` never selects native dropout, which waits for the host and cannot be replayed.
    is_native = config.runtime.dropout == "native" and _should_use(
        config, "dropout", "native", _native_dropout_obstacle(config, chip)
    )
    return Backend(
        precision=precision,
        attention=attention,
        norm=norm,
        dropout="native" if is_native else "hashed",
        loss="fused" if is_fused else "portable",
        loss_chunk=config.runtime.loss_chunk or _default_loss_chunk(config, chip),
        vocabulary_multiple=_alignment(chip),
        recomputes_layers=config.training.recompute,
        # MindSpore's CPU operators keep 16 bytes per element each time that a mask is hashed.
        # Keeping the mask of the forward pass takes only 4 bytes, so it is cheaper there.
        recomputes_dropout=is_fused or not chip.is_cpu,
        has_fp32_matmul="fp32" in chip.precisions,
        is_fused=is_fused,
        cpu_products=_cpu_products(config, is_fused),
        uses_aclnn=chip.is_ascend and chip.name in CHIPS,
        layout=_training_layout(config),
    )


def _training_layout(config: Config) -> RankLayout:
    """Return the layout that the `parallel` section asks for, on the ranks of this job."""
    parallel = config.parallel
    if parallel == ParallelConfig():  # A script may then build its model before it joins the job.
        return _SINGLE_RANK
    rank, ranks = job_position()
    check_tensor_divides_ranks(parallel.tensor, ranks)
    check_tensor_divides_model(parallel.tensor, config.model, "parallel.tensor")
    return RankLayout(rank, ranks, parallel.tensor, parallel.sharding)


def uses_cpu_kernels(config: Config) -> bool:
    """Return True if training uses the C++ operators."""
    if config.runtime.cpu_kernels == "portable":
        return False
    chip = current_chip()
    if chip.is_cpu and chip.resolve_precision(config.training.precision) == "fp32":
        obstacle = cpu_library.unavailable_reason()
    else:
        obstacle = "the C++ operators run only in fp32 on a CPU"
    return _should_use(config, "cpu_kernels", "fused", obstacle)


def max_rows_per_batch(config: Config) -> int | None:
    """Return the maximum rows that the attention kernel accepts, or None if it has no limit."""
    passes = 2 if config.training.r_drop else 1
    return FLASH_MAX_ROWS // passes if training_backend(config).attention == "flash" else None


def optimizer_kernel(config: Config) -> str:
    """Return "portable", "stock" (MindSpore's fused Adam step) or "fused" (the C++ operators)."""
    check_optimizer_kernel(config)
    chip = current_chip()
    obstacle = (
        None
        if chip.has_fused_optimizer
        else f"{chip.title} is not known to have a fused optimizer step"
    )
    if not _should_use(config, "optimizer", "fused", obstacle):
        return "portable"
    return "fused" if uses_cpu_kernels(config) else "stock"


def widest_matmul_dtype() -> Any:
    """Return fp32 if the current chip can multiply matrices in fp32, and fp16 otherwise."""
    return ms.float32 if "fp32" in current_chip().precisions else ms.float16


def _should_use(config: Config, key: str, fast_kernel: str, obstacle: str | None) -> bool:
    """Return True if the setting `runtime.<key>` selects `fast_kernel` and that kernel can run.

    `obstacle` is the reason why the kernel cannot run, or None. Raise a UserError if there is an
    obstacle and the user named the kernel explicitly.
    """
    setting = getattr(config.runtime, key)
    if setting == fast_kernel and obstacle:
        raise UserError(
            f"runtime.{key} is {fast_kernel}, but {obstacle}. Set runtime.{key} to auto."
        )
    return setting in (fast_kernel, "auto") and not obstacle


def _norm_kernel(config: Config, chip: Chip, is_fused: bool) -> str:
    kind = config.model.norm
    if chip.is_cpu and not is_fused and kind == "layer":
        if config.runtime.norm == "fused":  # Released configs may say this, so it is no error.
            _warn_of_portable_norm()
        return "portable"
    has_kernel = is_fused or kind in chip.fused_norms
    obstacle = None if has_kernel else f"{chip.title} has no fused {kind} norm"
    if not _should_use(config, "norm", "fused", obstacle):
        return "portable"
    return "ascend" if chip.is_ascend else "fused"


@functools.cache  # The backend is asked for several times, and one warning is enough.
def _warn_of_portable_norm() -> None:
    logger.warning(
        "runtime.norm is fused, but on a CPU only the C++ operators have a fused norm. They are "
        "not in use, so the portable norm runs."
    )


def _native_dropout_obstacle(config: Config, chip: Chip) -> str | None:
    """Return the reason why native dropout cannot be used, or None if it can."""
    if config.training.recompute:
        return "training.recompute needs runtime.dropout: hashed"
    if config.training.r_drop:
        return "training.r_drop needs runtime.dropout: hashed"
    if config.parallel.tensor > 1:
        return "parallel.tensor needs runtime.dropout: hashed"
    if config.runtime.deterministic:
        return "runtime.deterministic needs runtime.dropout: hashed"
    return None if chip.is_ascend else "only an NPU has native dropout"


def _flash_obstacle(chip: Chip, precision: str, model: ModelConfig) -> str | None:
    """Return the reason why flash attention cannot be used, or None if it can."""
    if not chip.has_flash_attention:
        return f"{chip.title} has no flash attention"
    if precision == "fp32":
        return "flash attention needs fp16 or bf16"
    if model.head_size % 16 or model.head_size > FLASH_MAX_HEAD_SIZE:
        return (
            f"flash attention needs a head size that is a multiple of 16, "
            f"up to {FLASH_MAX_HEAD_SIZE}"
        )
    if model.heads > FLASH_MAX_HEADS:
        return f"flash attention supports at most {FLASH_MAX_HEADS} heads"
    if model.biases_attention:
        return f"{model.positions} positions need the portable attention"
    return None


def _flash_training_obstacle(chip: Chip, precision: str, config: Config) -> str | None:
    """Return the reason why training cannot use flash attention, or None if it can."""
    if obstacle := _flash_obstacle(chip, precision, config.model):
        return obstacle
    if config.model.attention_dropout and config.runtime.dropout == "native":
        return "flash attention with model.attention_dropout needs runtime.dropout: hashed"
    return None


def _cpu_products(config: Config, is_fused: bool) -> str:
    if _should_use(config, "cpu_products", "bf16", _bf16_obstacle(is_fused)):
        return "bf16"
    if not _should_use(config, "cpu_products", "int16", _int16_obstacle(is_fused)):
        return "fp32"
    # The int16 product uses AVX2, so it is no faster than fp32 with AVX-512.
    is_faster = not cpu_library.has_instructions("avx512f")
    return "int16" if is_faster or config.runtime.cpu_products == "int16" else "fp32"


def _int16_obstacle(is_fused: bool) -> str | None:
    """Return the reason why the CPU cannot multiply in int16, or None if it can."""
    if not is_fused:
        return "int16 matmuls need the C++ operators, which run only in fp32 on a CPU"
    return None if cpu_library.has_instructions("avx2") else "int16 matmuls need AVX2"


def _bf16_obstacle(is_fused: bool) -> str | None:
    """Return the reason why the CPU cannot multiply in bf16, or None if it can."""
    if not is_fused:
        return "bf16 matmuls need the C++ operators, which run only in fp32 on a CPU"
    if not cpu_library.library().has_bf16:
        return "bf16 matmuls need a processor with AVX-512 BF16, and MindSpore's oneDNN"
    return None


def _default_loss_chunk(config: Config, chip: Chip) -> int:
    if chip.is_cpu:
        return 512
    # With a single chunk, the NPU's loss keeps its logits and need not compute them twice.
    return 8192 if chip.is_ascend and config.tokenizer.vocab_size <= 2**16 else 2048


def _alignment(chip: Chip) -> int:
    """Return this chip's alignment: the sizes of a matmul should be multiples of this number."""
    return 16 if chip.is_ascend else 1
