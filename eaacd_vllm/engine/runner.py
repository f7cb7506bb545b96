"""The hook: one mixin for both of vLLM's model runners."""

import sys
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eaacd_vllm.engine import plan, stock
from eaacd_vllm.engine.decoder import Decoder
from eaacd_vllm.engine.method_inputs import Batch
from eaacd_vllm.engine.observing import Observed, to_front_end
from eaacd_vllm.engine.plan import Request
from eaacd_vllm.engine.sampling import Constraints
from eaacd_vllm.engine.side_passes.kv import Caches
from eaacd_vllm.engine.startup import warmup
from eaacd_vllm.messages import Admitted, server_options
from eaacd_vllm.models.moe_kernels import usable_moe_kernels
from eaacd_vllm.upstream.patching import check_role, patch, swapped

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
        stock.vet(self.sampler, stock.Sampler, "runner.sampler")
        with warmup.measure_memory(self.device) as self.decoding_memory, torch.inference_mode():
            self.decoder = Decoder(self, server)
        self.model_memory_usage += self.decoding_memory.held
        self._requests: dict[str, Request] = {}
        self._step: tuple[Batch, list[plan.Segment]] | None = None
        self._observed: list[Observed] = []

        scorer = self.prompt_logprobs_worker
        self._scorer_module = sys.modules[type(scorer).__module__]
        check_role("model", self.get_model())
        check_role("scorer_module", self._scorer_module)
        patch(self.score_with_methods, on=scorer)
        patch(self.send_observers_numbers, on=scorer)

    def profile_run(self, *args: Any, **kwargs: Any) -> None:
        with warmup.wider_logits(self, self.decoder):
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
        decoder = self.decoder
        for new in scheduler_output.scheduled_new_reqs:
            slot = self.req_states.req_id_to_index[new.req_id]
            decoder.counting.add_request(slot, None)
            if (admitted := Admitted.of(params := new.sampling_params)) is None:
                continue
            if admitted.reads_cached_context:  # score whatever the cache did not supply
                self.prompt_logprobs_worker.prompt_logprob_start[slot] = 0
            if admitted.read_back:  # it asked for scores only to limit the prefix cache's hit
                self.prompt_logprobs_worker.uses_prompt_logprobs[slot] = False
            asks = params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
            resumed = len(new.prefill_token_ids) > new.prompt_len  # scored before preemption
            request = Request.of(
                decoder.methods[admitted.options.decoding],
                admitted.options,
                [decoder.observing.observers[name] for name in admitted.observers],
                scored_len=new.prompt_len if asks and not resumed else 0,
                reads_one_token=decoder.sampler.reads_one_token(params, slot),
                slot=slot,
                temperature=params.temperature,
                read_back=range(*admitted.read_back or (0, 0)),
                adapter=decoder.model.adapters.of_slot(slot),
            )
            if not request.read_back:
                decoder.counting.add_request(slot, request.call.method)
            if request.contrasts or request.observers:
                self._requests[new.req_id] = request
            if request.skips_by_noise:
                decoder.sampler.draw_by_seed(slot)
            if admitted.options.declaration.passage:
                decoder.model.passage_marks.mark(slot, admitted.marked)

    def _remove_request(self, req_id: str) -> bool:
        self._requests.pop(req_id, None)
        return super()._remove_request(req_id)

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        segments = plan.segments(input_batch, self._requests) if self._requests else []
        self._step, self._observed = None, []
        if segments:
            batch = self.batch(input_batch, hidden_states)
            self._step = batch, segments
            self.decoder.run_weak_models(batch, segments)
        for segment in (segment for segment in segments if segment.request.read_back):
            self._observed += self.decoder.observing.read_back(segment)
        if not (rows := plan.sampled_rows(segments)):
            return super().sample(hidden_states, input_batch, grammar_output)

        model = self.get_model()
        logits = self.decoder.sample(
            batch,
            rows,
            lambda: self._stock_logits(
                model.compute_logits, hidden_states[input_batch.logits_indices]
            ),
            len(input_batch.logits_indices),
            Constraints(self.decoder.sampler, input_batch, grammar_output).apply,
        )
        self.decoder.model.adapters.restore()
        unused = [logits]
        with swapped("supply_logits", model, lambda *_: unused.pop()):
            output = super().sample(hidden_states, input_batch, grammar_output)
        if unused:  # its tokens would be plain ones under a method's name
            raise RuntimeError("vLLM sampled without the model's compute_logits.")
        banned = grammar_output is not None or self.masked_token_ids is not None
        self._observed += self.decoder.observing.finish(logits, output[0].sampled_token_ids, banned)
        return output

    def _stock_logits(self, compute_logits: Any, hidden: Tensor) -> Tensor:
        self.decoder.model.adapters.restore()
        return compute_logits(hidden)

    def score_with_methods(
        self, score: Any, compute_logits: Any, hidden_states: Tensor, *args: Any
    ) -> Any:
        """vLLM only slices the hidden states here, so it gets token numbers to slice instead."""
        if self._step is None or not (rows := plan.scored_rows(self._step[1])):
            return score(compute_logits, hidden_states, *args)
        batch = self._step[0]

        def logits_of(tokens: Tensor) -> Tensor:
            chunk = range(int(tokens[0]), int(tokens[0]) + len(tokens))
            hidden = hidden_states[chunk.start : chunk.stop]
            return self.decoder.score(
                batch, rows, lambda: self._stock_logits(compute_logits, hidden), chunk
            )

        with swapped("score_in_small_chunks", self._scorer_module, self.decoder.max_rows):
            return score(logits_of, torch.arange(len(hidden_states)), *args)

    def send_observers_numbers(
        self, score: Any, compute_logits: Any, hidden_states: Tensor, input_batch: Any, *args: Any
    ) -> dict[str, Tensor]:
        scores = score(compute_logits, hidden_states, input_batch, *args)
        observed, self._observed = self._observed, []
        counts = self.decoder.counting.take(input_batch)
        return to_front_end(observed, input_batch.req_ids, scores) | counts

    def batch(self, input_batch: Any, hidden_states: Tensor) -> Batch:
        token_ids = self.req_states.all_token_ids  # [slots, positions]; the GPU runner wraps it
        return Batch(
            self.decoder.model,
            Caches(self),
            self.input_buffers.input_ids,
            self.input_buffers.positions,
            self.decoder.sampler.seeds,
            lambda row: getattr(token_ids, "gpu", token_ids)[input_batch.idx_mapping_np[row]],
            hidden_states,
        )
