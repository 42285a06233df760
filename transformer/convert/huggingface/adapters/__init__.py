"""Reads and writes LoRA adapters in the form of the PEFT library."""

ADAPTER_CONFIG = "adapter_config.json"
# PEFT warns of unknown keys in its config, so this file holds the settings that it has no key for.
MINDSEQ_FILE = "mindseq.json"
TENSOR_PREFIX = "base_model.model."  # PEFT puts this before the name of each tensor.
