# FedNLP's sequence tagging.
task: tagging
rounds: 4
data: {train: conll2003/eng.train, test: conll2003/eng.testa, max_length: 128}
partition: {kind: iid, clients: 219}
clients_per_round: 4
model: {name: distilbert/distilbert-base-uncased}
client: {optimizer: adamw, lr: 5e-5, batch_size: 16, steps: 4}
