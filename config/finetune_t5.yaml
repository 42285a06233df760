# Fine-tunes t5-small on Multi30k, English to German. docs/benchmarks.md has the result.
# Needs: pip install -e ".[hub]". For LoRA, which wants a higher rate:
#   --set finetune.lora.rank=8 training.optimizer.learning_rate=0.002
extends: base.yaml

finetune:
  model: google-t5/t5-small  # its shape, tokenizer and decoding defaults replace those of base.yaml

data:                        # the corpus of multi30k.yaml, which gives its origin and terms
  root: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/
  train:
    train: {source: train.en.gz, target: train.de.gz}
  valid:
    val: {source: val.en.gz, target: val.de.gz}
  test:
    test2016: {source: test_2016_flickr.en.gz, target: test_2016_flickr.de.gz}
  source_prefix: "translate English to German: "
  target_language: de
  max_length: 64

training:
  tokens_per_update: 512
  max_updates: 100
  label_smoothing: 0
  optimizer: {name: adamw, learning_rate: 0.0005}
  schedule: {name: linear, warmup: 10}
  checkpoint_every: 100
  validate_every: 100

decoding:
  beam: 4
  max_length: 128
