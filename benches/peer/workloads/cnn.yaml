# pfl-research's CIFAR-10 benchmark: many clients of 50 images and a 1.6 M parameter CNN.
task: classification
rounds: 6
data: {train: cifar10/train, test: cifar10/test}
partition: {kind: iid, clients: 200}
clients_per_round: 50
model: {name: cnn}
client: {optimizer: sgd, lr: 0.1, batch_size: 10, epochs: 1}
