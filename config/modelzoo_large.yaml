# ModelZoo's large Transformer, in its own flat keys: what scripts/run_standalone_train.sh trains
# when the working folder has no default_config_large.yaml. docs/from-modelzoo.md is the guide.
# NOT YET RUN at this size. A key that is left out has the value of ModelZoo's large config.
transformer_network: large
data_path: ../data/ende-l128-mindrecord
