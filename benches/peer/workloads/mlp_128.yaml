# Large batches for a small model.
task: classification
rounds: 10
data: {train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz}
partition: {kind: iid, clients: 40}
clients_per_round: 20
model: {name: mlp}
client: {optimizer: sgd, lr: 0.01, batch_size: 128, epochs: 1}
