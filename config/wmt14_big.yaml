# This config trains the big model of Vaswani et al., "Attention Is All You Need", on WMT 2014
# English to German.
# NOT YET RUN: these are the published hyperparameters, and we have no result with them.
# The paper's BLEU of 28.4 is on tokenized text with the last 20 checkpoints averaged.
extends: wmt14_base.yaml

model:
  hidden_size: 1024
  ffn_size: 4096
  heads: 16
  dropout: 0.3

training:
  tokens_per_batch: 4096
  max_updates: 300000
  optimizer: {learning_rate: 4.941e-4}
  keep_checkpoints: 20
