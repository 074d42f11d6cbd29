# MindSpore's split PanGu-alpha. It needs a text, and takes GPT-2's tokenizer in place of the original's.
task: lm
algorithm: {kind: split, bits: 6}
rounds: 200
data: {train: corpus.txt, test: 1%, max_length: 1024}
model: {name: pangu_350m, tokenizer: openai-community/gpt2, precision: fp16}
client:
  optimizer: {kind: adamw, betas: [0.9, 0.95]}
  lr: 1e-4
  weight_decay: 0.1
  clip_norm: 1
  schedule: {kind: cosine, warmup: 2000, floor: 1e-6, length: 200000}
  batch_size: 2
  steps: 1000
