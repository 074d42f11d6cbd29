"""Times split learning of GPT-2 on two processes of one core each: in turn, pipelined, and in plain PyTorch.

PyTorch's parties take turns over gloo on loopback, with fused AdamW, transformers' blocks and no padding. Each side's
first steps are left out. It needs the packages in scripts/requirements.txt.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

ROOT = Path(__file__).parent.parent
CLIP_NORM = 1.0


def lead(model: transformers.GPT2LMHeadModel, batch: torch.Tensor) -> None:
    """Take the leader's part in one forward and backward pass."""
    body = model.transformer
    embedded = body.drop(body.wte(batch[:, :-1]) + body.wpe.weight[: batch.shape[1] - 1])
    dist.send(embedded.detach(), 1)
    hidden, gradient = torch.empty(embedded.shape), torch.empty(embedded.shape)
    dist.recv(hidden, 1)
    scores = model.lm_head(body.ln_f(hidden.requires_grad_()))
    torch.autograd.backward(torch.nn.functional.cross_entropy(scores.flatten(0, 1), batch[:, 1:].flatten()))
    dist.send(torch.as_tensor(hidden.grad), 1)
    dist.recv(gradient, 1)
    torch.autograd.backward(embedded, gradient)


def follow(model: transformers.GPT2LMHeadModel, shape: tuple[int, int]) -> None:
    """Take the follower's part in the same."""
    embedded, gradient = (torch.empty(*shape, model.config.n_embd) for _ in range(2))
    dist.recv(embedded, 0)
    hidden = embedded.requires_grad_()
    for block in model.transformer.h:
        hidden = block(hidden)
    dist.send(hidden.detach(), 0)
    dist.recv(gradient, 0)
    torch.autograd.backward(hidden, gradient)
    dist.send(torch.as_tensor(embedded.grad), 0)


def party(rank: int, arguments: argparse.Namespace, folder: Path) -> None:
    """Train as one of PyTorch's two processes; the leader leaves its seconds a step in the folder."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    model = transformers.GPT2LMHeadModel.from_pretrained(arguments.model, dtype=torch.float32)
    model.train()
    own = [value for name, value in model.named_parameters() if (".h." in name) == (rank == 1)]
    groups = [[value for value in own if (value.dim() > 1) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "weight_decay": 0.0}], lr=1e-4, fused=True
    )
    ids = transformers.PreTrainedTokenizerFast.from_pretrained(arguments.model)(arguments.text.read_text())["input_ids"]
    windows = torch.tensor(ids).unfold(0, arguments.length + 1, arguments.length)
    ends = []
    for batch in windows.split(arguments.batch_size)[: arguments.steps + 2]:
        if rank == 0:
            lead(model, batch)
        else:
            follow(model, (arguments.batch_size, arguments.length))
        square = torch.nn.utils.get_total_norm([torch.as_tensor(value.grad) for value in own]).square()
        dist.all_reduce(square)
        torch.nn.utils.clip_grads_with_norm_(own, CLIP_NORM, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    if rank == 0:
        (folder / "seconds").write_text(str((ends[-1] - ends[1]) / arguments.steps))


def in_fedmpi(arguments: argparse.Namespace, folder: Path, micro_batches: int | None) -> float:
    """Give the seconds a step of a second round, with the saving of every party's state."""
    client = {"lr": 1e-4, "weight_decay": 0.1, "clip_norm": CLIP_NORM}
    experiment = {
        "task": "lm",
        "rounds": 2,
        "algorithm": {"kind": "split", "micro_batches": micro_batches},
        "data": {"train": str(arguments.text.resolve()), "max_length": arguments.length},
        "model": {"name": arguments.model},
        "client": client | {"batch_size": arguments.batch_size, "steps": arguments.steps},
    }
    file, output = folder / "split.yaml", folder / f"run-{micro_batches}"
    file.write_text(json.dumps(experiment))
    command = ["mpirun", "-n", "2", arguments.binary, "run", file, "--output", output, "--device=cpu"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return float(json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])["seconds"] / arguments.steps)


def main() -> None:
    """Print the three times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/fedmpi")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        parties = [torch.multiprocessing.Process(target=party, args=(rank, arguments, folder)) for rank in range(2)]
        for process in parties:
            process.start()
        for process in parties:
            process.join()
        theirs = float((folder / "seconds").read_text())
        in_turn, pipelined = (in_fedmpi(arguments, folder, count) for count in (1, None))
    print(f"PyTorch: {theirs:.3f} s a step")
    print(f"fedmpi, in turn: {in_turn:.3f} s")
    print(f"fedmpi, pipelined: {pipelined:.3f} s; {in_turn / pipelined:.2f} and {theirs / pipelined:.2f} times as fast")


if __name__ == "__main__":
    main()
