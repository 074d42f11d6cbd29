# OpenFedLLM's preference tuning with LoRA.
task: dpo
rounds: 4
data:
  train: dpo_politeness/instruction-data-with-preference.json
  prompt: "### Instruction:\n{instruction}\n{input}\n\n### Response:\n"
  chosen: chosen
  rejected: rejected
  max_length: 256
partition: {kind: iid, clients: 5}
clients_per_round: 2
model:
  name: HuggingFaceTB/SmolLM2-135M
  adapter: {kind: lora, rank: 8, alpha: 16, targets: [q_proj, v_proj]}
client: {optimizer: adamw, lr: 5e-4, batch_size: 8, steps: 2}
