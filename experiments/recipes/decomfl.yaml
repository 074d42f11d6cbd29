# DeComFL's example command: SST-2 by a prompt. OPT-125M's weights are pickled, so convert them first.
task: prompted_classification
algorithm: {kind: decomfl, estimator: forward, perturbations: 5, mu: 1e-3}
rounds: 2000
clients_per_round: 2
evaluate_every: 20
data:
  train: hf://datasets/stanfordnlp/sst2/data/train-*
  test: hf://datasets/stanfordnlp/sst2/data/validation-*
  template: sst2
  max_length: 32
partition: {kind: iid, clients: 3}
model: {name: ./opt-125m}
client: {lr: 1e-5, weight_decay: 5e-4, batch_size: 32, steps: 1}
