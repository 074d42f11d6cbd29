# Large batches.
task: classification
rounds: 4
data: {train: cifar10/train}
partition: {kind: iid, clients: 20}
clients_per_round: 4
model: {name: cnn}
client: {optimizer: sgd, lr: 0.01, batch_size: 128, epochs: 1}
