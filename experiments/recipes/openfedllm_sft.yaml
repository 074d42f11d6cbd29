# OpenFedLLM's recipe for instruction tuning.
task: lm
rounds: 200
clients_per_round: 2
data: {train: hf://datasets/vicgalle/alpaca-gpt4/data, limit: 20000, template: alpaca, max_length: 512}
partition: {kind: iid, clients: 20}
model:
  name: meta-llama/Llama-2-7b-hf
  adapter: {kind: lora, rank: 32, alpha: 64, dropout: 0.05}
  precision: bf16
  quantisation: int8
  checkpointing: true
client:
  optimizer: adamw
  lr: 5e-5
  batch_size: 16
  steps: 10
  clip_norm: 1
  schedule: {kind: cosine, floor: 1e-6}
