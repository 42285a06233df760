"""The Hugging Face model families, with one adapter module for each.

To add a family, subclass `base.Family` in a new module, and add an instance to `FAMILIES`.
"""

from transformer.convert.huggingface.families.bart import Bart
from transformer.convert.huggingface.families.base import Family
from transformer.convert.huggingface.families.gpt2 import Gpt2
from transformer.convert.huggingface.families.llama import Llama, Mistral
from transformer.convert.huggingface.families.marian import Marian
from transformer.convert.huggingface.families.mt5 import MT5, UMT5
from transformer.convert.huggingface.families.multilingual import M2M100, MBart
from transformer.convert.huggingface.families.pegasus import Pegasus
from transformer.convert.huggingface.families.qwen import Qwen2, Qwen3
from transformer.convert.huggingface.families.t5 import T5

# If several families fit a model equally well, the export uses the first of them.
FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (
        T5(),
        Gpt2(),
        Pegasus(),
        Bart(),
        Marian(),
        M2M100(),
        MBart(),
        MT5(),
        UMT5(),
        Llama(),
        Mistral(),
        Qwen2(),
        Qwen3(),
    )
}
