"""Prints the peak resident memory of LoRA training on a CPU, in each precision, for a model of TinyLlama's shape.

The model is random, and each step has 512 tokens, with checkpointing.
It needs the packages in scripts/requirements.txt, and 3 GB of disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FORMS = [
    ("fp32", None),
    ("bf16", None),
    ("fp16", None),
    ("fp32", "int8"),
    ("fp32", "nf4"),
    ("bf16", "int8"),
    ("bf16", "nf4"),
]
# In a process of its own: a child's peak counts from what its parent had when it forked.
MAKE_MODEL = """
import sys, torch, transformers
sizes = dict(hidden_size=2048, intermediate_size=5632, num_hidden_layers=22, num_attention_heads=32)
config = transformers.LlamaConfig(vocab_size=32000, num_key_value_heads=4, eos_token_id=3, **sizes)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(sys.argv[1], max_shard_size="1GB")
"""


def measure(binary: Path, folder: Path, precision: str, quantisation: str | None) -> tuple[int, float]:
    """Give the peak in bytes, and the seconds of the second round's step."""
    model = {
        "name": "model",
        "adapter": "lora",
        "checkpointing": True,
        "precision": precision,
        "quantisation": quantisation,
    }
    data = {"train": str(ROOT / "experiments/sample/requests.jsonl"), "format": "text", "max_length": 512}
    experiment = {"task": "lm", "rounds": 2, "data": data, "partition": {"clients": 1}, "model": model}
    file, run = folder / "experiment.yaml", folder / f"{precision}-{quantisation}"
    file.write_text(json.dumps(experiment | {"client": {"batch_size": 1, "steps": 1}}))
    job = subprocess.Popen([binary, "run", file, "--output", run, "--device=cpu"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise SystemExit(status)
    return usage.ru_maxrss * 1024, json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["seconds"]


def main() -> None:
    """Print a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/fedmpi")
    binary = parser.parse_args().binary
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-c", MAKE_MODEL, folder / "model"], check=True)
        (folder / "model/tokenizer.json").symlink_to(
            (ROOT / "tests/fixtures/models/llama-next/tokenizer.json").resolve()
        )
        print("| `precision` | `quantisation` | Peak, GB | Of fp32 | A step, s |\n|---|---|---|---|---|")
        peaks = []
        for precision, quantisation in FORMS:
            peak, seconds = measure(binary, folder, precision, quantisation)
            peaks.append(peak)
            print(
                f"| {precision} | {quantisation or ''} | {peak / 1e9:.2f} | {peak / peaks[0]:.2f} | {seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
