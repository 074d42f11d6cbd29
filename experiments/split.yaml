# distilgpt2, cut between a leader that has the text and followers that have the blocks.
task: lm
algorithm: {kind: split, bits: 8}
rounds: 3
data: {train: sample/requests.jsonl, test: 20%, text: chosen}
model: {name: distilbert/distilgpt2}
client:
  optimizer: {kind: adamw, betas: [0.9, 0.95]}
  lr: 1e-4
  weight_decay: 0.1
  clip_norm: 1
  schedule: {kind: cosine, warmup: 5, floor: 1e-6}
  batch_size: 8
  steps: 10
