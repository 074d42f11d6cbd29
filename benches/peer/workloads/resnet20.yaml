# FedML's form of CIFAR-10: few clients, and a ResNet with batch norm.
task: classification
rounds: 5
data: {train: cifar10/train, test: cifar10/test}
partition: {kind: iid, clients: 50}
clients_per_round: 10
model: {name: resnet20}
client: {optimizer: sgd, lr: 0.05, batch_size: 32, epochs: 1}
