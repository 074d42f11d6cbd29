# Times, places and other entities in assistant requests.
task: tagging
rounds: 20
data: {train: sample/requests.jsonl, test: 20%, text: tokens, label: tags}
partition: {kind: iid, clients: 6}
clients_per_round: 4
model: {name: sentence-transformers/all-MiniLM-L6-v2}
client: {optimizer: adamw, lr: 3e-4, batch_size: 8, epochs: 1}
