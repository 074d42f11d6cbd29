# Shepherd's instruction tuning with LoRA; the loss covers the response alone.
task: lm
rounds: 4
data:
  train: dolly/local_training_0.json
  test: dolly/global_test.json
  prompt: "### Instruction:\n{instruction}\n{context}\n\n### Response:\n"
  response: response
  max_length: 256
partition: {kind: iid, clients: 20}
clients_per_round: 2
model:
  name: HuggingFaceTB/SmolLM2-135M
  adapter: {kind: lora, rank: 8, alpha: 16, targets: [q_proj, v_proj]}
client: {optimizer: adamw, lr: 3e-4, batch_size: 8, steps: 2}
