"""Times `fedmpi generate` beside transformers' `generate`, greedily, on the same prompts and in fp32.

transformers gets prompts sorted by length, and is quoted at its best batch size, without its loading time. fedmpi's
time is the whole command's. It needs the packages in scripts/requirements.txt.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).parent.parent


def in_transformers(name: str, prompts: list[str], tokens: int, sizes: list[int]) -> tuple[float, list[list[int]]]:
    """Give the least time, and each prompt's new tokens."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    end = model.config.eos_token_id
    tokenizer.pad_token_id = end

    def encode(prompt: str) -> Any:  # noqa: ANN401
        if not tokenizer.chat_template:
            return tokenizer(prompt)
        return tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)

    times, found = [], dict[int, list[int]]()
    for size in sizes:
        began, encoded = time.perf_counter(), [encode(prompt) for prompt in prompts]
        order = sorted(range(len(prompts)), key=lambda row: len(encoded[row]["input_ids"]))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            batch = tokenizer.pad([encoded[row] for row in rows], return_tensors="pt")
            output = model.generate(**batch, max_new_tokens=tokens, do_sample=False, pad_token_id=end)
            found |= dict(zip(rows, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True))
        times.append(time.perf_counter() - began)
        print(f"transformers, batches of {size}: {times[-1]:.2f} s")
    return min(times), [own[: own.index(end) + 1] if end in own else own for _, own in sorted(found.items())]


def main() -> None:
    """Print the times, and how many continuations are the same."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/fedmpi")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, required=True, help="a JSON list of objects with `instruction`")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64])
    arguments = parser.parse_args()
    prompts = [row["instruction"] for row in json.loads(arguments.prompts.read_text())[: arguments.count]]
    theirs, expected = in_transformers(arguments.model, prompts, arguments.tokens, arguments.batch_sizes)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps([{"prompt": prompt} for prompt in prompts]), file=file, flush=True)
        command = [arguments.binary, "generate", arguments.model, "-f", file.name, "-n", str(arguments.tokens)]
        began = time.perf_counter()
        lines = subprocess.check_output([*command, "--device=cpu"]).splitlines()
        ours = time.perf_counter() - began
    same = sum(json.loads(line)["tokens"] == own for line, own in zip(lines, expected, strict=True))
    print(
        f"fedmpi: {ours:.2f} s, {theirs / ours:.1f} times as fast; {same} of {len(prompts)} continuations are the same"
    )


if __name__ == "__main__":
    main()
