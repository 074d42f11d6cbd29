# Intents of assistant requests: every weight of a small pretrained encoder is trained. `make demo` runs this.
task: classification
rounds: 20
data: {train: sample/requests.jsonl, test: 20%, text: text, label: intent}
partition: {kind: dirichlet, alpha: 1.0, clients: 8}
clients_per_round: 4
model: {name: sentence-transformers/all-MiniLM-L6-v2}
client: {optimizer: adamw, lr: 2e-4, batch_size: 8, epochs: 1}
