# ResNet-20 on class folders of CIFAR-10. Name them with --set data.train=FOLDER, whose train/ and test/ are the splits.
task: classification
rounds: 16
evaluate_every: 4
data: {train: cifar10}
partition: {kind: iid, clients: 20}
clients_per_round: 5
model: {name: resnet20}
client: {lr: 0.05, momentum: 0.9, batch_size: 32, schedule: cosine}
