# ImageNet's form, on images that are scaled up.
task: classification
rounds: 4
data: {train: cifar10/train, image_size: 96}
partition: {kind: iid, clients: 100}
clients_per_round: 2
model: {name: resnet18}
client: {optimizer: sgd, lr: 0.01, batch_size: 50, epochs: 1}
