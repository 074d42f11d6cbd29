# DPO on the adapter that instructions.yaml tuned, so run that first.
task: {kind: dpo, beta: 0.1}
rounds: 5
data:
  train: sample/requests.jsonl
  test: 20%
  prompt: "User: {text}\nAssistant:"
  chosen: " {chosen}"
  rejected: " {rejected}"
partition: {kind: iid, clients: 6}
clients_per_round: 2
model: {name: ../runs/instructions/model}
client: {optimizer: adamw, lr: 2e-4, batch_size: 8, steps: 2}
