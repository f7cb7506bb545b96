"""The hook: one mixin for both of vLLM's model runners."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eaacd_vllm.declarations import PLAIN
from eaacd_vllm.engine import plan, warmup
from eaacd_vllm.engine.decoder import Decoder
from eaacd_vllm.engine.passes.kv import Caches
from eaacd_vllm.engine.plan import Request, Row
from eaacd_vllm.engine.rows import Batch
from eaacd_vllm.engine.sampling import Constraints, reads_top_only
from eaacd_vllm.messages import Admitted, server_options
from eaacd_vllm.models.moe_kernels import usable_moe_kernels

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as Runner
else:
    Runner = object


class DecodingRunner(Runner):
    """Swaps `compute_logits` while vLLM samples or scores, and leaves the rest to it."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        server = server_options(self.vllm_config.additional_config)
        if server is None:
            raise RuntimeError("This worker class is selected by --decoding, not by --worker-cls.")
        with usable_moe_kernels(self.vllm_config, server.declarations):
            super().load_model(*args, **kwargs)
        with warmup.measure_memory(self.device) as self.decoding_memory, torch.inference_mode():
            self.decoder = Decoder(self, server)
        self.model_memory_usage += self.decoding_memory.held
        self._requests: dict[str, Request] = {}
        self._step: tuple[Batch, list[plan.Span]] | None = None
        self._signals: dict[str, Tensor] = {}

        scorer = self.prompt_logprobs_worker
        for name in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs"):
            setattr(scorer, name, functools.partial(self._score, getattr(scorer, name)))
        # The one array that vLLM takes from any step to a request's front end, without waiting.
        scores = scorer.compute_prompt_token_id_logprobs
        scorer.compute_prompt_token_id_logprobs = lambda *args: scores(*args) | self._signals

    def profile_run(self, *args: Any, **kwargs: Any) -> None:
        with warmup.wider_logits(self):
            super().profile_run(*args, **kwargs)
        warmup.rehearse(self, self.decoder)

    def capture_model(self, *, profile_only: bool = False) -> int:
        """vLLM may first capture against a throwaway KV cache, only to learn the graphs' size."""
        size = super().capture_model(profile_only=profile_only)
        if not self.needs_cudagraph_capture():
            return size
        ours = warmup.capture(self, self.decoder, self.cudagraph_manager.capture_stream)
        if profile_only:
            self.decoder.graphs.discard()
        else:
            self.decoding_memory.held += ours
        return size + ours

    def add_requests(self, scheduler_output: Any) -> None:
        super().add_requests(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            if (admitted := Admitted.of(params := new.sampling_params)) is None:
                continue
            slot = self.req_states.req_id_to_index[new.req_id]
            if admitted.reads_cached_context:  # score whatever the cache did not supply
                self.prompt_logprobs_worker.prompt_logprob_start[slot] = 0
            asks = params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
            resumed = len(new.prefill_token_ids) > new.prompt_len  # scored before preemption
            request = Request.of(
                self.decoder.methods[admitted.options.decoding],
                admitted,
                new.prompt_len if asks and not resumed else 0,
                reads_top_only(self, params, slot),
                slot,
                params.temperature,
            )
            if request.contrasts or request.wants_risk:
                self._requests[new.req_id] = request
            if admitted.options.declaration.passage:
                self.decoder.model.passages.mark(slot, admitted.passage)

    def _remove_request(self, req_id: str) -> bool:
        self._requests.pop(req_id, None)
        return super()._remove_request(req_id)

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        spans = plan.spans(input_batch, self._requests) if self._requests else []
        rows = plan.sampled_rows(spans)
        self._count_tokens(input_batch, rows)
        self._step, self._signals = None, {}
        if spans:
            batch = self.batch(input_batch, hidden_states)
            self._step = batch, spans
            self.decoder.run_weak_models(batch, spans)
        if not rows:
            return super().sample(hidden_states, input_batch, grammar_output)

        model = self.get_model()
        logits = self.decoder.sample(
            batch,
            rows,
            lambda: model.compute_logits(hidden_states[input_batch.logits_indices]),
            input_batch.num_reqs,
            Constraints(self, input_batch, grammar_output).apply,
        )
        unused = [logits]
        with _swapped(model, "compute_logits", lambda *_: unused.pop()):
            output = super().sample(hidden_states, input_batch, grammar_output)
        if unused:  # its tokens would be plain ones under a method's name
            raise RuntimeError("vLLM sampled without the model's compute_logits.")
        sampled, names = output[0].sampled_token_ids[:, 0], input_batch.req_ids
        self.decoder.traces.record(logits, sampled, names)
        masked = grammar_output is not None or self.masked_token_ids is not None
        signals = self.decoder.signaller.collect(logits, sampled, masked)
        self._signals = {names[sequence]: values for sequence, values in signals.items()}
        return output

    def _score(
        self, stock: Callable[..., Any], compute_logits: Any, hidden_states: Tensor, *args: Any
    ) -> Any:
        """vLLM only slices the hidden states here, so it gets token numbers to slice instead."""
        if self._step is None or not (rows := plan.scored_rows(self._step[1])):
            return stock(compute_logits, hidden_states, *args)
        batch = self._step[0]

        def logits_of(tokens: Tensor) -> Tensor:
            chunk = range(int(tokens[0]), int(tokens[0]) + len(tokens))
            hidden = hidden_states[chunk.start : chunk.stop]
            return self.decoder.score(batch, rows, lambda: compute_logits(hidden), chunk)

        scoring = sys.modules[type(self.prompt_logprobs_worker).__module__]
        with _swapped(scoring, "CHUNK_SIZE", self.decoder.max_rows):
            return stock(logits_of, torch.arange(len(hidden_states)), *args)

    def batch(self, input_batch: Any, hidden_states: Tensor) -> Batch:
        token_ids = self.req_states.all_token_ids  # [slots, positions]; the GPU runner wraps it
        return Batch(
            self.decoder.model,
            Caches(self),
            self.input_buffers.input_ids,
            lambda row: getattr(token_ids, "gpu", token_ids)[input_batch.idx_mapping_np[row]],
            hidden_states,
        )

    def _count_tokens(self, input_batch: Any, rows: list[Row]) -> None:
        ends = input_batch.num_computed_tokens_np + input_batch.num_scheduled_tokens
        counts = self.decoder.counts.on_host
        counts[PLAIN]["tokens"] += int((ends >= input_batch.prefill_len_np).sum()) - len(rows)
        for row in rows:
            counts[row.request.call.method]["tokens"] += 1


@contextmanager
def _swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
