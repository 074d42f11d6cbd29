# FedNLP's text classification: every weight of DistilBERT is trained.
task: classification
rounds: 4
data:
  train: banking77/train.csv
  test: banking77/test.csv
  text: text
  label: category
  max_length: 128
partition: {kind: iid, clients: 156}
clients_per_round: 4
model: {name: distilbert/distilbert-base-uncased}
client: {optimizer: adamw, lr: 5e-5, batch_size: 16, steps: 4}
