# This config trains the text-only Transformer-Tiny of Wu, Kong, Bi, Li and Kao, "Good for
# Misconceived Reasons", ACL 2021, on the lower-cased, tokenized Multi30k.
extends: multi30k.yaml

data:
  root: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/tok/
  train:
    train: {source: train.lc.norm.tok.en, target: train.lc.norm.tok.de}
  valid:
    val: {source: val.lc.norm.tok.en, target: val.lc.norm.tok.de}
  test:
    test2016: {source: test_2016_flickr.lc.norm.tok.en, target: test_2016_flickr.lc.norm.tok.de}
  bleu_tokenizer: none

tokenizer: {vocab_size: 10000, byte_fallback: false}

model:
  dropout: 0.3
  norm_position: post
  attention_bias: true

training:
  tokens_per_update: 8192
  tokens_per_batch: 4096
  max_updates: 8000
  optimizer: {name: adam, learning_rate: 0.005}
  schedule: {name: inverse_sqrt, warmup: 2000}
  clip: {name: none}
  checkpoint_every: 1ep
  validate_every: 1ep
  average_last: 10

runtime: {cpu_products: auto}

callbacks:
  early_stopping: {monitor: valid_loss, patience: 10}

decoding: {beam: 5, length_measure: plain}
