# A language model on plain text: every weight is trained on every token of the replies.
task: lm
rounds: 10
data: {train: sample/requests.jsonl, test: 20%, text: chosen}
partition: {kind: iid, clients: 6}
clients_per_round: 2
model: {name: distilbert/distilgpt2}
client: {optimizer: adamw, lr: 5e-5, batch_size: 8, steps: 4}
