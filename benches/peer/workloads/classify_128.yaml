# Large batches.
task: classification
rounds: 2
data: {train: banking77/train.csv, text: text, label: category, max_length: 128}
partition: {kind: iid, clients: 50}
clients_per_round: 2
model: {name: distilbert/distilbert-base-uncased}
client: {optimizer: adamw, lr: 5e-5, batch_size: 128, steps: 1}
