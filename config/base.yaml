# This config lists the common keys. Unchanged, it trains the built-in sample task in a few minutes.
# To train on your own text, write a file that starts with `extends: base.yaml`, or pass
# --set key=value. docs/configuration.md explains the rules, and docs/reference.md lists every key.

run_dir: null                # The run is saved in this folder. null means runs/<config name>.
seed: 1                      # The seed determines the initial weights, the data order and dropout.
device: auto                 # Choose auto, ascend, ascend:N, gpu or cpu.

data:
  root: null                 # Relative corpus paths start from this folder or URL.
  # train, valid and test each map names to corpora, as in
  # {news: {source: a.en, target: a.de}, talks: {tsv: b.tsv}}.
  train: {}                  # If this is empty, the built-in sample task is used.
  valid: {}                  # If this is empty, some training pairs are held out for validation.
  test: {}                   # `mindseq eval` scores these test sets.
  source_language: null      # A code such as en selects the source column of a table.
  # If target_language is null, BLEU's tokenizer is guessed from the script of the text.
  target_language: null      # A code such as zh selects the target column and BLEU's tokenizer.
  max_length: 256            # A pair is dropped if a side has more tokens, counting the end token.
  row_length: null           # Pairs are packed into rows of this length. null chooses it from the data.
  clean:                     # docs/data.md describes every cleaning step and file format.
    duplicates: true         # Repeated pairs are dropped.
    max_ratio: 3.0           # A pair is dropped if one side is over this many times as long as the other.

tokenizer:
  vocab_size: 8000           # The vocabulary has this many tokens, or fewer for a small corpus.
  joint: true                # true shares one vocabulary between both languages. false makes two.
  algorithm: bpe             # Choose bpe or unigram.
  byte_fallback: true        # Unknown characters are encoded as bytes, so that none is lost.

model:
  hidden_size: 128           # This is the width of the model. It must be divisible by heads.
  ffn_size: 256              # This is the inner width of the feed-forward blocks.
  heads: 4                   # Each attention block has this many heads.
  encoder_layers: 2          # The encoder has this many layers.
  decoder_layers: 2          # The decoder has this many layers.
  dropout: 0.1               # This rate applies to the embeddings and to the output of each block.
  attention_dropout: 0.0     # This rate applies to the attention weights.
  norm_position: pre         # pre normalizes the input of a block. post normalizes the residual sum.
  positions: sinusoidal      # Choose sinusoidal, learned, rotary, alibi or relative.
  share_embeddings: null     # true gives both sides one embedding table. null follows tokenizer.joint.
  tie_output: true           # The output projection uses the weights of the target embedding table.

training:
  tokens_per_update: 1024    # An update has this many target positions, over all devices together.
  tokens_per_batch: 4096     # Larger updates are split into micro-batches of at most this size.
  max_updates: 600           # The run ends when it reaches the first of these three limits.
  max_epochs: null           # An epoch is one pass over the training data.
  max_minutes: null          # This is wall-clock time, including the time before a resume.
  precision: auto            # Choose auto, fp32, fp16 or bf16. auto is the best type for the device.
  label_smoothing: 0.1       # This much probability moves from the correct token to the other tokens.
  optimizer:
    name: adamw              # Choose adam, adamw, muon, adafactor, lionw... Each has its own defaults.
    learning_rate: 0.003     # The learning rate rises to this peak during the warm-up.
  schedule:
    name: linear             # Choose linear (which decays to 0 at the end), cosine, inverse_sqrt...
    warmup: 100              # The warm-up lasts this many updates. You can also write 1ep or 5%.
  clip:
    name: global_norm        # Choose global_norm, norm (of each tensor), value or none.
    limit: 1.0               # A gradient norm or value above this limit is reduced to the limit.
  log_every: 10              # A row is written to metrics.jsonl once in this many updates.
  checkpoint_every: 200      # A checkpoint is saved once in this many updates. You can also write 1ep.
  keep_checkpoints: 3        # The run keeps this many of the newest checkpoints, and also the best one.
  validate_every: 200        # Validation runs once in this many updates. The best model is kept.

decoding:                    # These values are saved with the model as its defaults.
  beam: 4                    # Beam search keeps this many hypotheses. 1 is greedy search.
  length_penalty: 1.0        # This is w in the score, log-probability / ((5 + length) / 6)^w.
  max_length: null           # An output has at most this many tokens. null means the model's limit.
  batch_size: 32             # This many sentences are translated at a time.

callbacks: {}                # An example is {speed_monitor: {}, early_stopping: {patience: 5}}.
loggers: {}                  # An example is {tensorboard: {}}. See docs/recipes.md for both keys.
