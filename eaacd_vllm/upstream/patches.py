"""Every place where we change vLLM, or call a private part of it, by the name of our function
that does so.

A target is `module:path`. One that exists only at run time is `role.attribute` instead, where the
role is an object such as the model runner. `parameters` are the target's in the newest release,
without `self`; a last `...` stands for any others, which the patch passes on unread.
"""

from typing import NamedTuple


class Patch(NamedTuple):
    targets: tuple[str, ...]
    parameters: str | None  # None for a value that is not a function


def _at(*targets: str, takes: str | None) -> Patch:
    return Patch(targets, takes)


_ARGS = "vllm.engine.arg_utils:EngineArgs"
_ENGINE = "vllm.v1.engine"
_ONLINE, _OFFLINE = f"{_ENGINE}.async_llm:AsyncLLM", f"{_ENGINE}.llm_engine:LLMEngine"
_RENDERER = "vllm.renderers.base:BaseRenderer"
_ONLINE_RENDERER = "vllm.renderers.online_renderer:OnlineRenderer"
_RENDERED = "prompt arrival_time skip_mm_cache tok_params"
_PARSER = "vllm.parser.abstract_parser:Parser"
_OUTPUTS = "vllm.v1.engine.output_processor"
_OPENAI = "vllm.entrypoints.openai"
_COMPLETIONS = f"{_OPENAI}.completion.serving:OpenAIServingCompletion"
_CHAT = f"{_OPENAI}.chat_completion.serving:OpenAIServingChat"
_CHAT_BATCH = f"{_OPENAI}.chat_completion.batch_serving:OpenAIServingChatBatch"
_RESPONSES = f"{_OPENAI}.responses.serving:OpenAIServingResponses"
_MESSAGES = "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
_BUILD_ROUTES = "vllm.entrypoints.generate.api_router:init_generate_state"
_BODIES = (
    f"{_OPENAI}.completion.protocol:CompletionRequest",
    f"{_OPENAI}.chat_completion.protocol:ChatCompletionRequest",
)
_LAYERS = "vllm.model_executor.layers"
_CPU_ATTENTION = "vllm.v1.attention.backends.cpu_attn"
_CHAT_PARAMETERS = "request result_generator request_id model_name conversation ..."
_RESPONSE_PARAMETERS = (
    "request sampling_params result_generator context model_name tokenizer request_metadata "
    "created_time"
)

PATCHES = {
    # plugin.py. These must also fit a release that we refuse, so that we can refuse it.
    "add_decoding_flags": _at(f"{_ARGS}.add_cli_args", takes="parser ..."),
    "accept_decoding_keywords": _at(f"{_ARGS}.__init__", takes="..."),
    "configure_decoding": _at(f"{_ARGS}.create_engine_config", takes="usage_context ..."),
    # api/requests/rendering.py
    "note_cut": _at(f"{_RENDERER}.process_for_engine", takes=_RENDERED),
    "note_cut_async": _at(f"{_RENDERER}.process_for_engine_async", takes=_RENDERED),
    "ask_about_truncation": _at(
        "vllm.renderers.params:TokenizeParams._truncation_slice", takes="tokenizer length"
    ),
    "note_offline_chat": _at(f"{_RENDERER}.render_chat", takes="conversations ..."),
    "note_completion": _at(f"{_ONLINE_RENDERER}.render_completion", takes="request ..."),
    "note_chat": _at(f"{_ONLINE_RENDERER}.render_chat", takes="request ..."),
    "note_chat_batch": _at(f"{_CHAT_BATCH}.render_batch_chat_request", takes="request"),
    "note_response": _at(f"{_ONLINE_RENDERER}.render_responses", takes="request ..."),
    # api/requests/engine_hooks.py and cached_context.py, and api/replies/collecting.py
    "set_up_engine": _at(f"{_OFFLINE}.__init__", f"{_ONLINE}.__init__", takes="vllm_config ..."),
    "add_request": _at(f"{_ONLINE}.add_request", takes="request_id prompt params ..."),
    "add_offline_request": _at(f"{_OFFLINE}.add_request", takes="request_id prompt params ..."),
    "read_offline_outputs": _at(f"{_OFFLINE}.step", takes=""),
    "note_steps": _at(
        f"{_OUTPUTS}:OutputProcessor.add_request",
        takes="request prompt parent_req request_index queue",
    ),
    "read_observers_numbers": _at(
        f"{_ENGINE}.logprobs:LogprobsProcessor.update_from_output",
        takes="output packed_logprobs output_idx",
    ),
    "wake_collector": _at(f"{_OUTPUTS}:RequestOutputCollector.get_nowait", takes=""),
    "keep_deltas_apart": _at(f"{_OUTPUTS}:RequestOutputCollector.put", takes="output"),
    "admit_request": _at(
        f"{_ENGINE}.input_processor:InputProcessor.process_inputs",
        takes="request_id prompt params ...",
    ),
    "keep_beam_search_plain": _at(
        "vllm.sampling_params:BeamSearchParams.configure_logprobs", takes="sampling_params config"
    ),
    "expect_cached_context": _at(
        f"{_ENGINE}.logprobs:LogprobsProcessor.from_new_request", takes="tokenizer request"
    ),
    "leave_cached_context_unscored": _at(
        f"{_ENGINE}.logprobs:LogprobsProcessor._update_prompt_logprobs",
        takes="prompt_logprobs_tensors",
    ),
    # api/requests/route_hooks.py
    "admit_before_streaming": _at(
        "vllm.entrypoints.serve.engine.serving:BaseServing._log_inputs",
        takes="request_id inputs params lora_request",
    ),
    "admit_response_before_streaming": _at(
        f"{_RESPONSES}._generate_with_builtin_tools",
        takes="request_id engine_input sampling_params ...",
    ),
    "score_labels_plainly": _at(
        "vllm.entrypoints.generate.generative_scoring.serving:SamplingParams",
        f"{_OPENAI}.decisions.strategies:SamplingParams",
        takes="...",
    ),
    "keep_beam_search_options": _at(
        *(f"{body}.to_beam_search_params" for body in _BODIES),
        takes="max_tokens default_sampling_params",
    ),
    "refuse_stray_options": _at(
        *(f"{body}.to_{kind}_params" for body in _BODIES for kind in ("sampling", "beam_search")),
        takes="max_tokens default_sampling_params",
    ),
    "attach_our_routes": _at(
        "vllm.entrypoints.launchers.app:attach_endpoint_plugins", takes="app supported_tasks"
    ),
    "report_self_check": _at(_BUILD_ROUTES, takes="engine_client ..."),
    # api/replies/formats/
    "write_completion": _at(
        f"{_COMPLETIONS}.request_output_to_completion_response", takes="final_res_batch ..."
    ),
    "write_completion_stream": _at(
        f"{_COMPLETIONS}.completion_stream_generator",
        takes="request engine_inputs result_generator ...",
    ),
    "write_chat": _at(f"{_CHAT}.chat_completion_full_generator", takes=_CHAT_PARAMETERS),
    "write_chat_stream": _at(
        f"{_CHAT}.chat_completion_stream_generator_raw", takes=_CHAT_PARAMETERS
    ),
    "write_chat_batch": _at(
        f"{_CHAT_BATCH}.chat_completion_full_generator_batch",
        takes="request generators request_id model_name all_conversations tokenizer "
        "request_metadata parser_cls ...",
    ),
    "write_message": _at(f"{_MESSAGES}.messages_full_converter", takes="generator"),
    "write_message_stream": _at(f"{_MESSAGES}.message_stream_converter", takes="generator"),
    "keep_last_turn": _at(
        *(
            f"{_OPENAI}.responses.context:{kind}Context.append_output"
            for kind in ("Simple", "Parsable", "Harmony")
        ),
        takes="output",
    ),
    "write_response": _at(f"{_RESPONSES}.responses_full_generator", takes=_RESPONSE_PARAMETERS),
    "write_response_stream": _at(
        f"{_RESPONSES}.responses_stream_generator", takes=_RESPONSE_PARAMETERS
    ),
    # upstream/serving.py and parsers.py. All but the first are only called.
    "check_routes": _at(_BUILD_ROUTES, takes="engine_client state ..."),
    "read_prompt": _at(f"{_CHAT}._extract_prompt_components", takes="prompt"),
    "find_adapter": _at(f"{_CHAT}._maybe_get_adapters", takes="request ..."),
    "check_model": _at(f"{_CHAT}._check_model", takes="request"),
    "render_written_chat": _at(f"{_CHAT}.render_chat_request", takes="request ..."),
    "make_parser": _at(
        f"{_CHAT}._make_parser",
        f"{_RESPONSES}._make_response_parser",
        takes="request tokenizer chat_template_kwargs",
    ),
    "read_template_arguments": _at(
        *(f"{route}._effective_chat_template_kwargs" for route in (_CHAT, _RESPONSES)),
        takes="request",
    ),
    "parse_token": _at(
        f"{_PARSER}.parse_delta",
        takes="delta_text delta_token_ids request prompt_token_ids finished",
    ),
    "parse_whole": _at(
        f"{_PARSER}.parse", takes="model_output request enable_auto_tools model_output_token_ids"
    ),
    "count_reasoning": _at(f"{_PARSER}.count_reasoning_tokens", takes="token_ids"),
    # api/requests/temperature.py
    "default_temperature_of_body": _at(
        *(f"{body}.to_sampling_params" for body in _BODIES),
        f"{_OPENAI}.responses.protocol:ResponsesRequest.to_sampling_params",
        takes="...",  # the limit on tokens, whose name differs between them, then the defaults
    ),
    "default_temperature_of_llm": _at(
        "vllm.entrypoints.llm:LLM.get_default_sampling_params", takes=""
    ),
    # plugin.py, engine/scheduler.py and api/replies/counting.py
    "hook_scheduler": _at("vllm.config.scheduler:SchedulerConfig.get_scheduler_cls", takes=""),
    "forward_counts": _at(
        "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
        takes="scheduler_output model_runner_output",
    ),
    "count_emitted_tokens": _at(
        f"{_OUTPUTS}:OutputProcessor.process_outputs", takes="engine_core_outputs ..."
    ),
    # Methods that engine/worker.py and engine/runner.py override.
    "install_runner_mixin": _at("worker.init_device", takes=""),
    "check_after_warm_up": _at("worker.compile_or_warm_up_model", takes=""),
    "check_after_cache_growth": _at("worker.extend_kv_cache", takes="num_blocks"),
    "build_decoder": _at("runner.load_model", takes="..."),
    "profile_methods": _at("runner.profile_run", takes="..."),
    "capture_methods": _at("gpu_runner.capture_model", takes="profile_only"),
    "plan_requests": _at("runner.add_requests", takes="scheduler_output"),
    "forget_request": _at("runner._remove_request", takes="req_id"),
    "sample_with_methods": _at("runner.sample", takes="hidden_states input_batch grammar_output"),
    # engine/runner.py, engine/adapters.py and engine/sampling.py
    "supply_logits": _at("model.compute_logits", takes="..."),
    "score_with_methods": _at(
        "scorer.compute_prompt_logprobs",
        "scorer.compute_prompt_token_id_logprobs",
        takes="logits_fn hidden_states ...",
    ),
    "score_in_small_chunks": _at("scorer_module.CHUNK_SIZE", takes=None),
    "send_observers_numbers": _at(
        "scorer.compute_prompt_token_id_logprobs",
        takes="logits_fn hidden_states input_batch prompt_lens",
    ),
    "note_main_adapters": _at(
        "runner._set_active_loras", takes="prompt_lora_mapping token_lora_mapping ..."
    ),
    "note_active_processor": _at(
        "vllm.v1.worker.gpu.sample.logits_processor.interface:LogitsProcessor.add_request",
        takes="req_idx sampling_params",
    ),
    # engine/taps.py, engine/side_passes/weak.py and models/moe_kernels.py
    "divert_attention_call": _at(
        "vllm.v1.attention.backend:AttentionImpl.forward",
        takes="layer query key value kv_cache attn_metadata output ...",
    ),
    "divert_latent_attention_call": _at(
        f"{_LAYERS}.attention:MLAAttention.forward_impl",
        takes="q k_c_normed k_pe kv_cache attn_metadata output ...",
    ),
    "tap_fused_norm": _at("norm.forward_fused", takes="x residual ..."),
    "tap_fused_all_reduce": _at(
        "model_module.fused_allreduce_rms_norm", takes="hidden_states residual norm"
    ),
    "route_weakly": _at("router._select_experts", takes="hidden_states router_logits ..."),
    "steer_moe_kernel": _at(
        f"{_LAYERS}.fused_moe.routed_experts:RoutedExperts._get_quant_method",
        takes="prefix quant_config moe_config",
    ),
    # cpu/
    "allow_any_block_size": _at(
        f"{_CPU_ATTENTION}:CPUAttentionBackend.get_supported_kernel_block_sizes", takes="..."
    ),
    "allow_every_cache_dtype": _at(
        f"{_CPU_ATTENTION}:CPUAttentionBackend.supports_kv_cache_dtype", takes="kv_cache_dtype"
    ),
    "need_no_instruction_set": _at(f"{_CPU_ATTENTION}:_get_attn_isa", takes="..."),
    "load_as_stored": _at(
        "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights",
        takes="model_config model",
    ),
    "multiply_as_stored": _at(
        f"{_LAYERS}.utils:dispatch_cpu_unquantized_gemm",
        f"{_LAYERS}.vocab_parallel_embedding:dispatch_cpu_unquantized_gemm",
        takes="layer remove_weight",
    ),
    "truncate_in_pytorch": _at(
        "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p_triton", takes="logits k p ..."
    ),
    "normalise_at_once": _at(f"{_LAYERS}.layernorm:RMSNorm.forward_native", takes="x residual"),
    "rotate_at_once": _at(
        f"{_LAYERS}.rotary_embedding.base:RotaryEmbedding.forward_native",
        takes="positions query key",
    ),
    "run_experts": _at(
        f"{_LAYERS}.fused_moe.unquantized_fused_moe_method:UnquantizedFusedMoEMethod.forward_native",
        takes="layer x topk_weights topk_ids ...",
    ),
    "honour_expert_map": _at(
        f"{_LAYERS}.fused_moe.experts.cpu_moe:CPUUnquantizedExperts.apply",
        takes="output hidden_states w1 w2 topk_weights topk_ids activation global_num_experts "
        "expert_map ...",
    ),
}
