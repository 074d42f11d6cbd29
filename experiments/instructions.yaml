# Replies to assistant requests, tuned with LoRA. The loss covers the reply alone.
task: lm
rounds: 10
data:
  train: sample/requests.jsonl
  test: 20%
  prompt: "User: {text}\nAssistant:"
  response: " {chosen}"
partition: {kind: iid, clients: 6}
clients_per_round: 2
model:
  name: HuggingFaceTB/SmolLM2-135M
  adapter: {kind: lora, rank: 8, alpha: 16, targets: [q_proj, v_proj]}
client: {optimizer: adamw, lr: 1e-3, batch_size: 8, steps: 4}
