# This config gives our best score on the lower-cased, tokenized Multi30k. docs/benchmarks.md has
# the result, and shows how much each setting contributes.
extends: multi30k_paper.yaml

data:
  train:
    backward: {reverse: train}
  stages:                    # The model first learns both directions, and then only English to German.
    - {epochs: 10}
    - {weights: {backward: 0}}

model:
  hidden_size: 160
  ffn_size: 320
  heads: 5
  dropout: 0.2
  norm_position: pre
  attention_bias: false
  positions: rotary

training:
  tokens_per_update: 2048
  max_updates: null
  max_epochs: 46
  r_drop: 4
  optimizer: {name: muon, learning_rate: 0.008}
  schedule: {name: linear, warmup: 100, decay_fraction: 0.8}
  clip: {name: global_norm}
  validate_every: 3000
  average_last: null

callbacks:
  early_stopping: null

decoding: {beam: 10, length_penalty: 1.4}
