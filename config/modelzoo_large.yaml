# This config trains ModelZoo's large Transformer, and is written in ModelZoo's flat keys.
# scripts/run_standalone_train.sh uses it if the working folder has no default_config_large.yaml.
# A key that is left out has the value from ModelZoo's large config. See docs/from-modelzoo.md.
# NOT YET RUN: we have not trained a model of this size.
transformer_network: large
data_path: ../data/ende-l128-mindrecord
