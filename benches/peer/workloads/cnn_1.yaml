# A step for each image.
task: classification
rounds: 4
data: {train: cifar10/train}
partition: {kind: iid, clients: 100}
clients_per_round: 4
model: {name: cnn}
client: {optimizer: sgd, lr: 0.01, batch_size: 1, epochs: 1}
