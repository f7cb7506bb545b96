"""Starts `vllm serve --decoding eaacd` with vLLM's default flags, and sends it requests.

python -m benchmarks.gpu.first_run [default | quantised | two-ranks]

The reference cannot follow these models. The server's own self-check judges its numbers, and the
requests must finish, with finite log-probabilities that are not the plain ones.
"""

import argparse
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.harness import ON_GPU, random_weights_environment
from tests.support import compare
from tests.support.checkpoints import build_checkpoint
from tests.support.server import Server, serve
from tests.support.shapes import SHAPES, with_number_tokenizer

LAYERS = 3  # at real widths, these fit a card of 16 GiB
BLOCK = 128  # of weights that share an FP8 scale
# On a CPU the defaults would take most of the memory, and minutes for the longest prompt.
SMALL = () if ON_GPU else ("--max-model-len", 256, "--kv-cache-memory-bytes", 2**26)


def real_widths(shape: str, folder: Path) -> list[Any]:
    return [
        with_number_tokenizer(SHAPES / (shape if ON_GPU else "tiny"), folder),
        *("--hf-overrides", json.dumps({"num_hidden_layers": LAYERS}), "--load-format", "random"),
        *("--worker-extension-cls", "benchmarks.speed.random_weights.Register"),
    ]


def quantised(folder: Path) -> list[Any]:
    """A small Qwen3-MoE in the format of Qwen's FP8 checkpoints."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "head_dim": 128, "num_experts": 16}
    build_checkpoint("qwen3", folder, tie_word_embeddings=True, **sizes)
    tensors, largest = load_file(folder / "model.safetensors"), torch.finfo(torch.float8_e4m3fn).max
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight"):
            blocks = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
            scale = blocks.abs().amax((1, 3), keepdim=True) / largest
            tensors[name] = (blocks / scale).reshape(weight.shape).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scale.squeeze((1, 3))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    config["quantization_config"] = scheme | {"weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return [folder]


SERVERS = {
    "default": lambda folder: real_widths("qwen1.5-moe", folder),
    "quantised": quantised,
    "two-ranks": lambda folder: [*real_widths("qwen3-moe", folder), "--tensor-parallel-size", 2],
}


def exercise(server: Server) -> None:
    """A batch with a prompt that fills the context: with skips, without, and plain."""
    context = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    lengths = [context - 8, *range(1, 200, 6)]
    prompts = [compare.random_prompt(seed, length) for seed, length in enumerate(lengths)]
    server.complete(prompts, max_tokens=8)
    ours, plain = (
        [
            compare.generated_logprobs(choice)
            for choice in server.complete(prompts, {"decoding": name}, max_tokens=8, logprobs=3)
        ]
        for name in ("eaacd", "plain")
    )
    values = [value for answer in ours for top in answer for value in top.values()]
    if not all(map(math.isfinite, values)) or ours == plain:
        raise SystemExit("EAACD's log-probabilities are not finite, or are the plain ones.")
    counts = {
        name: server.metric(f"eaacd_{name}_total", method="eaacd")
        for name in ("tokens", "skipped_tokens", "masked_rows")
    }
    print(f"Served prompts of up to {lengths[0]:,} tokens: {counts}")
    if counts["tokens"] != 2 * 8 * len(prompts) or not counts["masked_rows"]:
        raise SystemExit("EAACD did not decode every token, or masked nothing.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", nargs="?", choices=SERVERS, default="default")
    build = SERVERS[parser.parse_args().server]
    with tempfile.TemporaryDirectory() as folder:
        command = [*build(Path(folder)), "--decoding", "eaacd", *SMALL]
        with serve(*command, env=random_weights_environment(10, 0.5), timeout=1800) as server:
            log = server.log()
            print(*re.findall(r"Decoding[ :].*| (?:attention|moe) +\|.*", log), sep="\n")
            if ON_GPU and "Triton, 0 CUDA graphs" in log:
                raise SystemExit("No CUDA graph was captured.")
            exercise(server)


if __name__ == "__main__":
    main()
