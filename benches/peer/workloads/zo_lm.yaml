# DeComFL's prompted SST-2: forward passes alone, every weight perturbed.
task: prompted_classification
rounds: 4
data:
  train: sst2/train.tsv
  test: sst2/dev.tsv
  prompt: "{sentence} It was"
  label: label
  label_words: {"0": " bad", "1": " good"}
  max_length: 32
partition: {kind: iid, clients: 8}
clients_per_round: 2
model: {name: distilbert/distilgpt2}
algorithm: {kind: decomfl, estimator: forward, perturbations: 5, mu: 1e-3}
client: {optimizer: sgd, lr: 5e-6, batch_size: 32, steps: 1}
