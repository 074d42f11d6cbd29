# Four algorithms on mildly and on strongly skewed clients. It needs Debian's package dataset-fashion-mnist.
experiment: ../fashion_mnist.yaml
set:
  rounds: 100
  evaluate_every: 5
  data.validation: 5%
  partition: {kind: dirichlet, clients: 100}
  client.lr: 0.02
grid:
  algorithm: [fedavg, {kind: fedprox, mu: 0.5}, scaffold, fednova]
  partition.alpha: [0.1, 1]
seeds: 3
report: {target: 0.8}
