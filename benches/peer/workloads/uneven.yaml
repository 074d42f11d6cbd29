# The clients' sizes differ more than a hundredfold.
task: classification
rounds: 3
data: {train: cifar10/train}
partition: {kind: quantity, alpha: 1, clients: 60}
clients_per_round: 60
model: {name: cnn}
client: {optimizer: sgd, lr: 0.01, batch_size: 10, epochs: 1}
