# A step for each image.
task: classification
rounds: 4
data: {train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz}
partition: {kind: iid, clients: 100}
clients_per_round: 4
model: {name: mlp}
client: {optimizer: sgd, lr: 0.01, batch_size: 1, epochs: 1}
