# Every weight of BERT-base is trained.
task: classification
rounds: 2
data: {train: banking77/train.csv, text: text, label: category, max_length: 128}
partition: {kind: iid, clients: 156}
clients_per_round: 2
model: {name: google-bert/bert-base-uncased}
client: {optimizer: adamw, lr: 5e-5, batch_size: 16, steps: 2}
