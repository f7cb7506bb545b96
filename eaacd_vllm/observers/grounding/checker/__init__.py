"""Judges sentences against sources alone, with a small entailment model and a fitted head.

Importing this package loads neither PyTorch nor transformers. Only building a `Checker` does.
"""

from eaacd_vllm.observers.grounding.checker.claims import Claim, claim_of, claims_of
from eaacd_vllm.observers.grounding.checker.evidence import MAX_QUOTE, Quote
from eaacd_vllm.observers.grounding.checker.file import CheckerFile, gpu_bytes
from eaacd_vllm.observers.grounding.checker.judging import Checker, Verdict
from eaacd_vllm.observers.grounding.checker.process import (
    CheckerProcess,
    CheckerUnavailable,
    Session,
)

__all__ = [
    "MAX_QUOTE",
    "Checker",
    "CheckerFile",
    "CheckerProcess",
    "CheckerUnavailable",
    "Claim",
    "Quote",
    "Session",
    "Verdict",
    "claim_of",
    "claims_of",
    "gpu_bytes",
]
