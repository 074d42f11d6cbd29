# LEAF's model of characters.
task: lm
rounds: 4
data: {train: tinyshakespeare/input.txt, max_length: 80}
partition: {kind: iid, clients: 50}
clients_per_round: 4
model: {name: char_lstm}
client: {optimizer: sgd, lr: 0.8, batch_size: 10, steps: 8}
