# The FedAvg paper's two-layer network on Fashion-MNIST, from Debian's package dataset-fashion-mnist.
task: classification
rounds: 100
evaluate_every: 10
data:
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  test: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
partition: {kind: dirichlet, alpha: 0.5, clients: 100}
clients_per_round: 10
model: {name: mlp}
client: {optimizer: sgd, lr: 0.05, batch_size: 10, epochs: 1}
