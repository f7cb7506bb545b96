"""The start-ups that are rehearsed. FULL=1 in the environment adds to those that CI runs."""

import os
from collections.abc import Callable
from typing import NamedTuple

from tests.support.shapes import SHAPES

FULL = os.environ.get("FULL") == "1"
# Processes at once. Under xdist, the other worker has the second core.
JOBS = int(os.environ.get("JOBS", 1 if "PYTEST_XDIST_WORKER" in os.environ else 2))


class Case(NamedTuple):
    shape: str  # in tests/data/shapes
    card: str
    ranks: int = 1
    decoding: str | None = "eaacd"
    max_num_seqs: int | None = None
    layers: int = 2
    fault: Callable[[], None] | None = None  # plants itself, before the engine starts
    risk: bool = False  # whether it has a risk file, for plain, and a grounding file
    kv_cache_dtype: str = "auto"
    expert_parallel: bool = False
    shadow: str = "query"  # EAACD's by default
    feature: str = ""  # in `FEATURES`

    def __str__(self):
        parts = self.shape, f"{self.ranks}x{self.card}", self.decoding or "stock", self.max_num_seqs
        parts += self.layers != 2 and f"{self.layers}layers", self.fault and self.fault.__name__
        parts += (
            self.kv_cache_dtype != "auto" and "fp8kv",
            self.expert_parallel and "ep",
            self.feature,
        )
        return "-".join(str(part) for part in parts if part)


EAGLE3 = {"method": "eagle3", "model": str(SHAPES / "qwen3-moe-eagle3")}
FEATURES = {
    "eagle3": {"speculative_config": EAGLE3 | {"num_speculative_tokens": 2}},
    "mtp": {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}},
    "lora": {"enable_lora": True, "lora_target_modules": ["qkv_proj", "o_proj"]},
    "sleep": {"enable_sleep_mode": True},
    "offloading": {"kv_offloading_size": 1},
}

COSTED = Case("qwen1.5-moe", "H100", max_num_seqs=128)
STOCK = COSTED._replace(decoding=None)
MARLIN = Case("qwen3-moe-fp8", "A100")
TWO_H100S = Case("qwen3-moe", "H100", 2)
REROUTED_B200 = Case("qwen3-moe-fp8", "B200", decoding="scmoe")
DEFAULT_B200 = Case("qwen3-moe", "B200", decoding="eaacd,cd")
WITH_RISK = Case("granite", "L4", decoding="eaacd,cad", risk=True, feature="offloading")
GPT_OSS = Case("gpt-oss-20b", "H100", max_num_seqs=8)
DEEPSEEK = Case("deepseek-v3", "H100", max_num_seqs=64, kv_cache_dtype="fp8")
FUSED_NORMS = Case("qwen3.5-moe", "H100", 2, max_num_seqs=2, shadow="none")
DRAFTING = Case("glm-4.5-air", "H100", max_num_seqs=8, feature="mtp")
SLEEPING = Case("granite", "L4", decoding="plain", max_num_seqs=8, risk=True, feature="sleep")
ADAPTED = Case("qwen3-moe", "H100", max_num_seqs=8, feature="lora")

CASES = [
    DRAFTING,
    ADAPTED,
    DEEPSEEK,
    GPT_OSS,
    DEFAULT_B200,
    Case("llama-moe", "L4", 2, "eaacd,scmoe"),
    TWO_H100S,
    MARLIN,
    WITH_RISK,
    COSTED,
    REROUTED_B200,
]
if FULL:
    CASES += [
        Case("qwen1.5-moe", "H100"),
        Case("qwen3-moe", "H100", max_num_seqs=8, layers=3, feature="eagle3"),
        Case("qwen1.5-moe", "A100", 2, "eaacd,cd,scmoe,dola,end", layers=4),
        Case("qwen3-moe-fp8", "H100"),
        Case("qwen3-moe-fp8", "B200", 2),
        Case("qwen3-moe-fp8", "L4", 2),
        Case("qwen1.5-moe", "B200", decoding="eaacd,scmoe"),
        Case("granite", "H100", 2),
        Case("granite", "RTX5090"),
        Case("llama-moe", "B200"),
        Case("glm-4.5-air", "H100", 2, max_num_seqs=8, kv_cache_dtype="fp8", expert_parallel=True),
        Case("minimax-m2", "H100", max_num_seqs=8),
        Case("deepseek-v2-lite", "H100", decoding="eaacd,cad,scmoe", max_num_seqs=8),
        Case("kimi-k2", "H100", max_num_seqs=8),
    ]
