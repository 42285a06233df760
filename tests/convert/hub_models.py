"""Builds tiny random models with transformers, and runs them as references for mindseq."""

import io
import json

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from mindspore import Tensor, nn

from transformer.data.packing import build_batch, pack, packed_lengths
from transformer.data.sample_task import sample_pairs

TEXTS = [text for pair in sample_pairs("valid") for text in pair]
BART_LIKE_SIZES = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "max_position_embeddings": 48,
    **{f"{stack}_attention_heads": 2 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 40 for stack in ("encoder", "decoder")},
}


def train_sentence_piece(texts, path, **options):
    """Write a SentencePiece model to `path`, and return its pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, minloglevel=2, bos_id=-1, **options
    )
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(token_id) for token_id in range(len(processor))]


def train_byte_pairs(folder, special_tokens):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, 400, show_progress=False, special_tokens=special_tokens)
    trained.save_model(str(folder))


def t5(folder):
    """Build a model like Flan-T5.

    Its feed-forward blocks are gated, its attention is narrower than its hidden size, and its
    embedding has more rows than its tokenizer has tokens.
    """
    train_sentence_piece(
        TEXTS, folder / "spiece.model", vocab_size=120, pad_id=0, eos_id=1, unk_id=2
    )
    config = transformers.T5Config(
        vocab_size=224,
        **{"d_model": 32, "d_kv": 8, "num_heads": 3, "d_ff": 40, "num_layers": 2},
        **{"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config), {"max_length": 14}


def bart(folder):
    train_byte_pairs(folder, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    config = transformers.BartConfig(vocab_size=400, **BART_LIKE_SIZES)
    generation = {"forced_bos_token_id": 0, "min_length": 6, "max_length": 14, "num_beams": 3}
    generation.update(no_repeat_ngram_size=2, early_stopping=True, length_penalty=2.0)
    return transformers.BartForConditionalGeneration(config), generation


def marian(folder):
    pieces = {
        piece
        for side, texts in (("source", TEXTS[::2]), ("target", TEXTS[1::2]))
        for piece in train_sentence_piece(texts, folder / f"{side}.spm", vocab_size=70)
    }
    ordered = ["</s>", "<unk>", ">>de<<", *sorted(pieces - {"</s>", "<unk>"}), "<pad>"]
    piece_ids = {piece: token_id for token_id, piece in enumerate(ordered)}
    (folder / "vocab.json").write_text(json.dumps(piece_ids))
    pad = len(ordered) - 1
    config = transformers.MarianConfig(
        **{"vocab_size": pad + 1, "pad_token_id": pad, "decoder_start_token_id": pad},
        **{"activation_function": "swish", "scale_embedding": True, **BART_LIKE_SIZES},
    )
    return transformers.MarianMTModel(config), {"bad_words_ids": [[pad]], "max_length": 14}


def gpt2(folder):
    train_byte_pairs(folder, ["<|endoftext|>"])
    config = transformers.GPT2Config(
        vocab_size=400,
        n_embd=32,
        n_layer=2,
        n_head=2,
        n_positions=48,
        bos_token_id=0,
        eos_token_id=0,
    )
    return transformers.GPT2LMHeadModel(config), {"max_new_tokens": 9, "no_repeat_ngram_size": 2}


# Each builder writes tokenizer files, and returns a model and its generation settings.
BUILDERS = {builder.__name__: builder for builder in (t5, bart, marian, gpt2)}


def build(family, folder, dtype=torch.float32, **save_options):
    """Save a tiny random model of a family in `folder`, and return the folder."""
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    model, generation = BUILDERS[family](folder)
    # The noise makes sure that no norm weight is 1, no bias is 0, and the outputs vary.
    with torch.no_grad():
        for weight in model.parameters():
            noise = 0.25 * torch.randn_like(weight)
            if weight.requires_grad:
                weight += noise
        if family == "marian":
            model.final_logits_bias += torch.randn_like(model.final_logits_bias)
    model.generation_config.update(**generation)
    model.to(dtype).save_pretrained(folder, **save_options)
    return folder


class TransformersReference:
    """A model and its tokenizer as transformers loads them, to compare mindseq with."""

    def __init__(self, name):
        config = transformers.AutoConfig.from_pretrained(name)
        self.has_encoder = config.is_encoder_decoder
        auto_class = "AutoModelForSeq2SeqLM" if self.has_encoder else "AutoModelForCausalLM"
        self.model, self.loading_info = getattr(transformers, auto_class).from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def ids(self, source, target):
        """Return the source ids and the target ids of a pair of texts."""
        labels = self.tokenizer(text_target=target, add_special_tokens=self.has_encoder).input_ids
        end = [] if self.has_encoder else [self.tokenizer.eos_token_id]
        return self.tokenizer(source).input_ids, labels + end

    def forward(self, source, target):
        """Return the logits at each target position. `source` and `target` are lists of ids."""
        if self.has_encoder:
            return self.model(torch.tensor([source]), labels=torch.tensor([target])).logits[0]
        return self.model(torch.tensor([source + target[:-1]])).logits[0, len(source) - 1 :]

    def logits(self, source, target):
        with torch.no_grad():
            return self.forward(source, target).numpy()

    def scores(self, pairs):
        """Return the log-probability of the target of each pair of texts."""
        scores = []
        for source, target in (self.ids(*pair) for pair in pairs):
            log_probs = torch.tensor(self.logits(source, target)).log_softmax(1)
            scores.append(log_probs[range(len(target)), target].sum().item())
        return scores

    def generate(self, text, **options):
        inputs = self.tokenizer(text, return_tensors="pt")
        (ids,) = self.model.generate(**inputs, **options)
        start = 0 if self.has_encoder else inputs.input_ids.shape[1]
        return self.tokenizer.decode(ids[start:], skip_special_tokens=True)


class LogitFactors(nn.Cell):
    """Returns the decoder states and the output embedding, whose product is the logits."""

    def __init__(self, model):
        super().__init__(auto_prefix=False)
        self.model = model

    def construct(self, source_ids, source_mask, target_ids, target_mask):
        return self.model.logit_factors(
            self.model(source_ids, source_mask, target_ids, target_mask)
        )


def largest_logit_difference(model, bos_id, reference, pairs, row_length):
    """Return the largest difference between the logits of the training graph and of transformers.

    The pairs of ids are run twice: packed into rows, and with one pair in each row.
    """
    is_decoder_only = not model.spec.has_encoder
    lengths = np.array([[len(side) for side in pair] for pair in pairs]).T
    packed = pack(*packed_lengths(*lengths, is_decoder_only), row_length)
    assert len(packed) < len(pairs)
    graph = LogitFactors(model)
    differences = []
    expected = [reference.logits(*pair) for pair in pairs]
    for rows in (packed, [[pair] for pair in range(len(pairs))]):
        batch = build_batch(rows, *zip(*pairs), (len(pairs), row_length), bos_id, is_decoder_only)
        states, embedding = (factor.asnumpy() for factor in graph(*map(Tensor, batch[:4])))
        states_by_row = np.split(states, len(pairs))
        for row, row_states, segments in zip(rows, states_by_row, batch.target_eos_mask):
            for segment, pair in enumerate(row, start=1):
                logits = row_states[segments == segment] @ embedding.T
                differences.append(abs(logits - expected[pair]).max())
    return float(np.max(differences))
