# Long texts, most of which fill the length.
task: classification
rounds: 2
data: {train: 20news/20news-bydate.tar.gz, text: text, label: label, max_length: 256}
partition: {kind: iid, clients: 100}
clients_per_round: 2
model: {name: distilbert/distilbert-base-uncased}
client: {optimizer: adamw, lr: 5e-5, batch_size: 8, steps: 2}
