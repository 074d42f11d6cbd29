# OpenFedLLM's recipe for DPO, from the result of its instruction tuning in place of its Wizard-Vicuna model.
task: {kind: dpo, beta: 0.1}
rounds: 200
clients_per_round: 2
data: {train: hf://datasets/Anthropic/hh-rlhf/*/train.jsonl.gz, limit: 20000, template: vicuna, max_length: 512}
partition: {kind: iid, clients: 5}
model: {name: ../../runs/openfedllm_sft/model, precision: bf16, quantisation: int8, checkpointing: true}
client:
  optimizer: adamw
  lr: 5e-4
  batch_size: 16
  steps: 10
  clip_norm: 1
  schedule: {kind: cosine, floor: 1e-5}
