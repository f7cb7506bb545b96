"""Judges sentences against sources alone, with a small entailment model and a fitted head.

Importing this package loads neither PyTorch nor transformers. Only building a `Checker` does.
"""

from eaacd_vllm.observers.grounding.checker.claims import Claim, claims_of
from eaacd_vllm.observers.grounding.checker.evidence import Quote
from eaacd_vllm.observers.grounding.checker.file import CheckerFile
from eaacd_vllm.observers.grounding.checker.judging import Checker, Verdict
from eaacd_vllm.observers.grounding.checker.process import CheckerProcess

__all__ = ["Checker", "CheckerFile", "CheckerProcess", "Claim", "Quote", "Verdict", "claims_of"]
