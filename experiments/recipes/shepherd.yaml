# Shepherd's defaults. It needs Shepherd's folder of client files, and a LLaMA model of 7B.
task: {kind: lm, loss_on: everything}
rounds: 50
clients_per_round: 10%
data: {train: data/10, template: alpaca, max_length: 512}
model:
  name: meta-llama/Llama-2-7b-hf
  adapter: {kind: lora, rank: 16, alpha: 16, dropout: 0.05, targets: [q_proj]}
  precision: fp16
  quantisation: int8
client:
  optimizer: adamw
  lr: 3e-4
  batch_size: 8
  accumulation: 8
  epochs: 10
  clip_norm: 1
  step_schedule: linear
