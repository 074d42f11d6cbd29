# FedNLP's recipe for 20 Newsgroups, with FedOPT's AdamW clients. It needs FedNLP's two HDF5 files.
task: classification
rounds: 30
clients_per_round: 10
data: {train: 20news_data.h5, max_length: 256}
partition: {kind: fednlp, file: 20news_partition.h5, method: uniform}
model: {name: distilbert/distilbert-base-uncased}
client:
  optimizer: adamw
  lr: 5e-5
  batch_size: 32
  epochs: 1
  clip_norm: 1
  step_schedule: {kind: linear, warmup: 6%}
