# DeComFL on Fashion-MNIST, from Debian's package dataset-fashion-mnist: no backward pass, and 80 bytes up from a client.
task: classification
rounds: 500
evaluate_every: 100
data:
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  test: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
partition: {kind: iid, clients: 8}
clients_per_round: 2
model: {name: cnn_mnist}
algorithm: {kind: decomfl, estimator: central, perturbations: 20, mu: 1e-3}
client: {lr: 2e-4, momentum: 0.9, batch_size: 32}
