"""Builds tiny random models of the multilingual families, with tokenizers as people save them."""

import io
import json
import random

import sentencepiece
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from tests.convert.hub_models import BART_LIKE_SIZES, TEXTS, TransformersReference

OTHER_SCRIPTS = ["你好，世界。", "Привет, мир!", "مرحبا بالعالم", "नमस्ते दुनिया", "Tiếng Việt ½"]
# These are English and German as each family spells them. The T5 families have no language tokens.
LANGUAGES = {
    "nllb": ("eng_Latn", "deu_Latn"),
    "m2m100": ("en", "de"),
    "mbart50": ("en_XX", "de_DE"),
}
T5_SIZES = {
    **{"d_model": 32, "d_kv": 8, "num_heads": 2, "d_ff": 40, "num_layers": 3},
    **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
    "num_decoder_layers": 2,
}


def hard_lines(count=300):
    """Return lines that mix words with unusual spaces, scripts and the texts of special tokens."""
    spaces = ["  ", "   ", *"\t\u00a0\u3000\u200b\u200d\u2581\u2028\x01"]
    characters = ["e\u0301", "👩\u200d👧", "1,000.5", "...", "'s", "&amp;", *"ﬁＡ１㍿🙂鹰ßİ"]
    tokens = "</s> <s> <unk> <pad> <mask> deu_Latn de_DE __de__ <extra_id_0>"
    fragments = [*" ".join([*TEXTS[:6], tokens]).split(), *OTHER_SCRIPTS, *spaces, *characters]
    rng = random.Random(0)
    return [
        "".join(rng.choice(fragments) + rng.choice(["", " "]) for _ in range(rng.randint(1, 9)))
        for _ in range(count)
    ]


def write_sentence_piece(path, **options):
    """Train a SentencePiece model, write it to `path`, and return its pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS, *OTHER_SCRIPTS]),
        model_writer=model,
        minloglevel=2,
        character_coverage=1.0,
        **options,
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(token_id) for token_id in range(len(processor))]


def write_tokenizer_config(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def nllb(folder):
    pieces = write_sentence_piece(
        folder / "sentencepiece.bpe.model", model_type="bpe", vocab_size=260
    )
    tokens = dict(enumerate(["<s>", "<pad>", "</s>", "<unk>"]))
    tokens.update(enumerate([*NLLB_CODES, "<mask>"], start=len(pieces) + 1))
    added_tokens = {
        token_id: {"content": text, "special": True, "lstrip": text == "<mask>"}
        for token_id, text in tokens.items()
    }
    for token in added_tokens.values():
        token["normalized"] = token["lstrip"]
    write_tokenizer_config(
        folder,
        tokenizer_class="NllbTokenizer",
        additional_special_tokens=NLLB_CODES,
        added_tokens_decoder=added_tokens,
    )
    size = len(pieces) + 1 + len(NLLB_CODES) + 3  # NLLB has more embeddings than tokens.
    config = transformers.M2M100Config(vocab_size=size, **BART_LIKE_SIZES)
    return transformers.M2M100ForConditionalGeneration(config)


def m2m100(folder):
    pieces = write_sentence_piece(
        folder / "sentencepiece.bpe.model", model_type="bpe", vocab_size=260
    )
    # The vocabulary has another order than the SentencePiece model, and lacks one of its pieces.
    ordered = ["<s>", "<pad>", "</s>", "<unk>", *sorted(set(pieces[3:]) - {"世"})]
    vocabulary = {piece: token_id for token_id, piece in enumerate(ordered)}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.M2M100Tokenizer(
        str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model")
    )
    write_tokenizer_config(
        folder,
        tokenizer_class="M2M100Tokenizer",
        additional_special_tokens=list(tokenizer.lang_token_to_id),
    )
    config = transformers.M2M100Config(vocab_size=len(ordered) + 100, **BART_LIKE_SIZES)
    return transformers.M2M100ForConditionalGeneration(config)


def mbart50(folder):
    pieces = write_sentence_piece(folder / "sentencepiece.bpe.model", vocab_size=160)
    write_tokenizer_config(folder, tokenizer_class="MBart50Tokenizer", language_codes="ML50")
    config = transformers.MBartConfig(
        vocab_size=len(pieces) + 54,
        scale_embedding=True,
        decoder_start_token_id=2,
        **BART_LIKE_SIZES,
    )
    return transformers.MBartForConditionalGeneration(config)


def write_t5_tokenizer(folder):
    special_ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    write_sentence_piece(folder / "spiece.model", vocab_size=416, byte_fallback=True, **special_ids)
    special_tokens = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    write_tokenizer_config(folder, tokenizer_class="T5Tokenizer", extra_ids=0, **special_tokens)


def with_separate_output(model):
    """Give the model an output matrix of its own, as the published mT5 and UMT5 have."""
    model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    model.config.tie_word_embeddings = False
    return model


def mt5(folder):
    write_t5_tokenizer(folder)
    config = transformers.MT5Config(vocab_size=420, **T5_SIZES)
    return with_separate_output(transformers.MT5ForConditionalGeneration(config))


def umt5(folder):
    write_t5_tokenizer(folder)
    # UMT5 is published with a tokenizer.json that writes unknown characters as bytes.
    content = json.loads(
        transformers.T5Tokenizer.from_pretrained(folder).backend_tokenizer.to_str()
    )
    content["model"]["byte_fallback"] = True
    content["pre_tokenizer"] = content["pre_tokenizer"]["pretokenizers"][-1]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    config = transformers.UMT5Config(vocab_size=420, tie_word_embeddings=False, **T5_SIZES)
    return with_separate_output(transformers.UMT5ForConditionalGeneration(config))


BUILDERS = {builder.__name__: builder for builder in (nllb, m2m100, mbart50, mt5, umt5)}


def build(family, folder):
    """Save a tiny random model of a family in `folder`, and return the folder."""
    folder.mkdir()
    torch.manual_seed(0)
    model = BUILDERS[family](folder)
    noise = 0.25 if family in LANGUAGES else 0.1  # T5 does not scale its attention scores down.
    with torch.no_grad():  # The noise makes sure that no norm weight is 1, and no bias is 0.
        for weight in model.parameters():
            weight += noise * torch.randn_like(weight)
    # A trained model never writes padding, which transformers gives no position in M2M100.
    model.generation_config.update(max_length=14, suppress_tokens=[model.config.pad_token_id])
    model.save_pretrained(folder)
    return folder


class MultilingualReference(TransformersReference):
    """A model in transformers that translates between two languages, if it has language tokens."""

    def __init__(self, name, languages=None):
        super().__init__(name)
        self.options = {}
        if languages:
            self.tokenizer.src_lang, self.tokenizer.tgt_lang = languages
            self.options["forced_bos_token_id"] = self.tokenizer(text_target="a").input_ids[0]

    def generate(self, text, **options):
        return super().generate(text, **self.options, **options)
