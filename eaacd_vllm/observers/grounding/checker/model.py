"""Runs an entailment model on pairs of evidence and claim. Only this and `speed` use PyTorch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from numpy.typing import NDArray

from eaacd_vllm.errors import UserError
from eaacd_vllm.observers.grounding.checker import speed
from eaacd_vllm.observers.grounding.checker.claims import Claim

LABELS = ("entailment", "contradiction")
_DEPTHS = (9 / 12, 11 / 12)  # as shares of the layers; chosen by cross-validation
_WINDOW = 512  # tokens of a pair, unless the model takes fewer
_GPU_BATCH = 4096  # tokens


class Output(NamedTuple):
    # The mean state of the claim's own tokens at each of `_DEPTHS`, and then the model's own
    # log-odds of each of `LABELS`.
    features: NDArray

    @property
    def entailment(self) -> float:
        return float(self.features[-len(LABELS)])

    @property
    def contradiction(self) -> float:
        return float(self.features[-1])


class EntailmentModel:
    def __init__(self, name: str, revision: str | None, device: str, dtype: str | None) -> None:
        """The default `dtype` is bfloat16 on a CPU that has instructions for it, else float32."""
        transformers.logging.disable_progress_bar()
        self._device = torch.device(device)
        self.dtype = dtype or speed.default_dtype(self._device)
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, revision=revision, dtype=getattr(torch, self.dtype)
            )
            self.parameters: int = model.num_parameters()
            self._model = speed.quickened(model.to(self._device).eval().requires_grad_(False))
        except Exception as error:  # the hub, the file formats and CUDA each raise their own
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"Cannot load the checker's model {name}: {cause}") from error
        labels = {label.lower(): place for place, label in model.config.id2label.items()}
        if not set(LABELS) <= labels.keys():
            raise UserError(
                f"The checker needs a model with the labels entailment and contradiction, and "
                f"{name} has {', '.join(labels):.80}."
            )
        self._labels = [labels[label] for label in LABELS]
        self._layers = [round(depth * model.config.num_hidden_layers) for depth in _DEPTHS]
        self._has_types = getattr(model.config, "type_vocab_size", 0) > 1
        self._padding = tokenizer.pad_token_id or 0
        self._tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # a "[SEP]" in a text is only text
        positions = getattr(model.config, "max_position_embeddings", _WINDOW)
        self._window = min(_WINDOW, tokenizer.model_max_length, positions)
        snapshot = Path(transformers.utils.cached_file(name, "config.json", revision=revision))
        self.revision = None if Path(name).is_dir() else snapshot.parent.name
        self.width: int = len(_DEPTHS) * model.config.hidden_size + len(LABELS)

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def fitting(self, claim: Claim) -> Iterator[Claim]:
        """Divides a claim until each part leaves half of the window to the evidence."""
        text, context = claim.text, claim.context
        if self.count(context) > self._window // 4:
            yield from self.fitting(Claim(text, context[len(context) // 2 + 1 :]))
        elif self.count(f"{context} {text}") <= self._window // 2 or len(text) < 2:
            yield claim
        else:
            middle = text.rfind(" ", len(text) // 4, len(text) // 2) + 1 or len(text) // 2
            yield from self.fitting(Claim(text[:middle], context))
            yield from self.fitting(Claim(text[middle:], context))

    def read(self, pairs: Sequence[tuple[str, Claim]]) -> list[Output]:
        """A CPU reads each pair alone. That is as fast, and no pair can change another's score."""
        encoded = [self._encode(*pair) for pair in pairs]
        order = sorted(range(len(pairs)), key=lambda place: -len(encoded[place][0]))
        outputs: dict[int, Output] = {}
        while len(outputs) < len(order):
            longest = len(encoded[order[len(outputs)]][0])
            size = 1 if self._device.type == "cpu" else _GPU_BATCH // longest
            batch = order[len(outputs) : len(outputs) + size]
            outputs |= zip(batch, self._forward([encoded[place] for place in batch]), strict=True)
        return [outputs[place] for place in range(len(pairs))]

    def _encode(self, evidence: str, claim: Claim) -> tuple[list[int], list[int], list[bool]]:
        """The pair's tokens, their types, and which of them are the claim's own."""
        said = f"{claim.context} {claim.text}" if claim.context else claim.text
        first, second = self._tokenizer.encode_batch([evidence, said], add_special_tokens=False)
        first.truncate(self._window - len(second) - self._tokenizer.num_special_tokens_to_add(True))
        pair = self._tokenizer.post_process(first, second)
        own_from = len(said) - len(claim.text)
        places = zip(pair.sequence_ids, pair.offsets, strict=True)
        return pair.ids, pair.type_ids, [n == 1 and end > own_from for n, (_, end) in places]

    @torch.inference_mode()
    def _forward(self, batch: list[Any]) -> list[Output]:
        def padded(rows: Any, padding: int = 0) -> torch.Tensor:
            tensors = [torch.tensor(row) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, True, padding).to(self._device)

        ids, types, own = zip(*batch, strict=True)
        inputs = {"token_type_ids": padded(types)} if self._has_types else {}
        mask = padded([1] * len(row) for row in ids)
        found = self._model(
            padded(ids, self._padding), attention_mask=mask, output_hidden_states=True, **inputs
        )
        weights = padded(own).float()[:, :, None]  # [pairs, tokens, 1]
        states = torch.cat([found.hidden_states[layer] for layer in self._layers], 2)
        means = (states * weights).sum(1) / weights.sum(1).clamp(min=1)
        odds = found.logits.double().softmax(-1)[:, self._labels].logit(1e-6)
        return [Output(row) for row in torch.cat([means, odds], 1).cpu().numpy()]
