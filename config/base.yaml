# Every common setting. As it stands, this trains the built-in sample task in a few minutes.
# For your own text, write a file that starts with `extends: base.yaml`, or pass --set key=value.
# docs/configuration.md has the rules, and docs/reference.md every key.

run_dir: null                # where the run is kept; null is runs/<config name>
seed: 1                      # fixes the first weights, the order of the data and dropout
device: auto                 # auto | ascend | ascend:N | gpu | cpu

data:
  root: null                 # folder or URL that corpus paths count from
  train: {}                  # {news: {source: a.en, target: a.de}, talks: {tsv: b.tsv}}; none: the sample task
  valid: {}                  # the same form; none: a slice of train is held out
  test: {}                   # the same form; what `eval` scores
  source_language: null      # such as en: picks the source among a file's named columns
  target_language: null      # such as zh: picks the target, and BLEU's tokenizer; null guesses from the script
  max_length: 256            # tokens a side, end token included; longer pairs are left out
  row_length: null           # pairs are packed into rows this long; null takes it from the data
  clean:                     # docs/data.md has every step, and the formats
    duplicates: true         # keep one of each pair
    max_ratio: 3.0           # drop a pair if one side has this many times the other's pieces

tokenizer:
  vocab_size: 8000           # pieces; lowered if the corpus cannot fill it
  joint: true                # one vocabulary for both languages, or one for each
  algorithm: bpe             # bpe | unigram
  byte_fallback: true        # spell unseen characters in bytes, so that none is lost

model:
  hidden_size: 128           # width of the model; heads must divide it
  ffn_size: 256              # width inside the feed-forward blocks
  heads: 4                   # attention heads
  encoder_layers: 2          # depth of the encoder
  decoder_layers: 2          # depth of the decoder
  dropout: 0.1               # on embeddings and on each block's output
  attention_dropout: 0.0     # on attention weights
  norm_position: pre         # pre | post: normalise a block's input, or its sum with the residual
  positions: sinusoidal      # sinusoidal | learned | rotary | alibi | relative
  share_embeddings: null     # source and target use one table; null is yes if they share a vocabulary
  tie_output: true           # the output projection is the target's table

training:
  tokens_per_update: 1024    # target positions, over all devices and micro-batches
  tokens_per_batch: 4096     # the most that one device holds at a time; accumulation follows
  max_updates: 600           # the first of these three limits that is reached ends the run
  max_epochs: null           # passes over the corpus
  max_minutes: null          # wall clock, over all resumes
  precision: auto            # auto | fp32 | fp16 | bf16; auto is the chip's best
  label_smoothing: 0.1       # probability that is spread over the wrong pieces
  optimizer:
    name: adamw              # adam | adamw | muon | adafactor | lionw...; an option left out takes that one's default
    learning_rate: 0.003     # the schedule's peak
  schedule:
    name: linear             # linear (to zero at the run's end) | cosine | inverse_sqrt...
    warmup: 100              # over which the rate rises to its peak: updates, or such as 1ep or 5%
  clip:
    name: global_norm        # global_norm | norm (of each tensor) | value | none
    limit: 1.0               # the largest norm or value that is let through
  log_every: 10              # updates between rows of metrics.jsonl
  checkpoint_every: 200      # updates between checkpoints, or such as 1ep
  keep_checkpoints: 3        # the newest ones; the best is kept beside them
  validate_every: 200        # updates between validations; the best model is kept

decoding:                    # stored with the model as its defaults
  beam: 4                    # 1 is greedy search
  length_penalty: 1.0        # w in log-probability / ((5 + length) / 6)^w
  max_length: null           # most output tokens; null is as many as the model takes
  batch_size: 32             # sentences at a time

callbacks: {}                # {speed_monitor: {}, early_stopping: {patience: 5}}; docs/recipes.md
loggers: {}                  # {tensorboard: {}}; also mlflow, wandb and in_memory
