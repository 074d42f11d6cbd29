#!/usr/bin/env bash
# What check_slurm and check_two_hosts share. Sourcing it moves the caller into a network namespace of its own, which
# needs root, and gives it a scratch folder with a small experiment.

if [[ ${FEDMPI_ISOLATED:-} != true ]]; then
    FEDMPI_ISOLATED=true exec unshare --net --mount "$0" "$@"
fi
ip link set lo up
cd "$(dirname "$0")/.." || exit
export FEDMPI=${FEDMPI:-$PWD/target/release/fedmpi} OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

scratch=$(mktemp -d)
experiment=$scratch/experiment.yaml
cat >"$experiment" <<YAML
task: tagging
rounds: 150
data: {train: $PWD/experiments/sample/requests.jsonl, test: 10%}
partition: {kind: iid, clients: 12}
clients_per_round: 4
model: {name: $PWD/tests/fixtures/models/bert-token}
client: {lr: 1e-3, batch_size: 4}
YAML

fail() {
    echo "FAILED: $* (see $scratch)" >&2
    exit 1
}

# Checks that two run folders hold the same model, and the same metrics but for the times.
same_result() {
    cmp "$1/model/model.safetensors" "$2/model/model.safetensors" &&
        cmp <(sed 's/"seconds":[^,]*,//' "$1/metrics.jsonl") <(sed 's/"seconds":[^,]*,//' "$2/metrics.jsonl")
}
