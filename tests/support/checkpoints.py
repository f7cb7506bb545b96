"""Tiny random checkpoints, saved under each family's published tensor names.

Weights are far larger than a fresh model's, so that attention and logits are peaked: masks are
then non-empty, and the shadows differ.
"""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 259  # bytes and three special tokens; odd, so that vLLM pads it
EOS = 257
CONTEXT = 1024
HIDDEN = 64
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 256,
    "eos_token_id": EOS,
    "pad_token_id": 258,
    "tie_word_embeddings": False,
}
QWEN = {
    "num_experts": 12,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "norm_topk_prob": False,
}
SIGMOID = {
    "n_routed_experts": 12,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "beta_fast": 32.0, "beta_slow": 1.0}
YARN |= {"factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
# vLLM takes only the published sizes.
LATENT = {
    "num_attention_heads": 2,
    "head_dim": 64,  # what transformers rotates
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
# Name -> transformers' class prefix, and what differs from COMMON.
NATIVE = {
    "qwen": ("Qwen2Moe", QWEN | {"num_hidden_layers": 7}),
    "qwen-small": ("Qwen2Moe", QWEN | {"num_hidden_layers": 2}),
    "qwen-sure": ("Qwen2Moe", QWEN | {"num_hidden_layers": 2, "sharpness": 4}),
    "qwen-sliding": ("Qwen2Moe", QWEN | {"use_sliding_window": True, "sliding_window": 20}),
    "granite": (
        "GraniteMoe",
        {
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "num_local_experts": 10,
            "num_experts_per_tok": 3,
            "tie_word_embeddings": True,
            "embedding_multiplier": 0.25,
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.2,
            "logits_scaling": 2.0,
        },
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 4, "num_experts_per_tok": 1}),
    "qwen3": ("Qwen3Moe", QWEN | {"norm_topk_prob": True, "shared_expert_intermediate_size": 0}),
    "olmoe": (
        "Olmoe",
        {
            "num_attention_heads": 2,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "norm_topk_prob": False,
        },
    ),
    "glm": (
        "Glm4Moe",
        SIGMOID | {"attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5},
    ),
    "minimax": (
        "MiniMaxM2",
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "rotary_dim": 16,
            "scoring_func": "sigmoid",
            "use_routing_bias": True,
        },
    ),
    # Layers 0 and 2 slide, and 1 does not.
    "gpt-oss": (
        "GptOss",
        {
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "sliding_window": 20,
            "rope_parameters": YARN | {"truncate": False},
        },
    ),
    "deepseek-v2": (
        "DeepseekV2",
        SIGMOID
        | LATENT
        | {"scoring_func": "softmax", "topk_method": "group_limited_greedy"}
        | {"norm_topk_prob": False, "q_lora_rank": None},
    ),
    "deepseek-v3": ("DeepseekV3", SIGMOID | LATENT | {"q_lora_rank": 48}),
    # A hybrid: its other layers are short convolutions.
    "lfm2": (
        "Lfm2Moe",
        {
            "num_attention_heads": 2,
            "layer_types": ["conv", "full_attention", "conv", "full_attention"],
            "num_hidden_layers": 4,
            "num_dense_layers": 1,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "routed_scaling_factor": 1.5,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3-dense": ("Qwen3", {"num_hidden_layers": 5}),
    "gemma": (
        "Gemma3Text",
        {
            "num_hidden_layers": 5,
            "sliding_window": 20,
            "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
        },
    ),
    "olmo2": ("Olmo2", {"num_attention_heads": 2}),
    "dense": ("Llama", {"num_hidden_layers": 2, "num_attention_heads": 2}),
}
# Families that transformers lacks: LLaMA with other MLPs, written out by hand.
BY_HAND = {
    "llama-moe": {
        "architectures": ["LlamaMoEForCausalLM"],
        "model_type": "llama_moe",
        "auto_map": {"AutoConfig": "configuration_llama_moe.LlamaMoEConfig"},
        "num_experts": 4,
        "num_selects": 2,
        "gate_network": "mlp",
        "intermediate_size": 128,
        "size_experts": [[32, 32, 32, 32], [20, 44, 32, 32], [43, 21, 40, 24]],
        "score_scale_factor": [1.0, 1.5, 2.0],
    },
    "deepseek": {
        "architectures": ["DeepseekForCausalLM"],
        "model_type": "deepseek",
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekConfig"},
        "num_attention_heads": 2,
        "hidden_act": "silu",
        "n_routed_experts": 8,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "norm_topk_prob": False,
        "scoring_func": "softmax",
    },
}
# The published checkpoints bring their own config class, which vLLM needs.
DEEPSEEK_REMOTE_CODE = """
from transformers import LlamaConfig

class DeepseekConfig(LlamaConfig):
    model_type = "deepseek"
"""


def build_checkpoint(name, path, **overrides):
    """Write the checkpoint `name` to the folder `path`, and return the folder."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if name in NATIVE:
            prefix, changes = NATIVE[name]
            model = _random_model(prefix, copy.deepcopy(COMMON | changes | overrides))
            model.to(_stored_dtype(name)).save_pretrained(path)
        else:
            _write_by_hand(COMMON | BY_HAND[name] | overrides, path)
    _byte_tokenizer().save_pretrained(path)
    return path


def _stored_dtype(name):
    """bfloat16, as real checkpoints are. Recorded replies and near-ties depend on the others."""
    return torch.float32 if name.startswith(("qwen", "granite", "dense")) else torch.bfloat16


def _random(*shape, gain=1.0):
    return torch.randn(shape) * gain / shape[-1] ** 0.5


def _random_model(prefix, settings):
    sharpness = settings.pop("sharpness", 1)  # of the head; above 1, many tokens are certain
    config = getattr(transformers, f"{prefix}Config")(**settings)
    model = getattr(transformers, f"{prefix.removesuffix('Text')}ForCausalLM")(config)
    gains = {"q_proj": 2, "k_proj": 2, "lm_head": 3, "embed_tokens": 4, ".gate.": 2, "router": 2}
    gains |= {"q_b_proj": 3}
    if prefix == "GptOss":  # so that the activation's clamps bite
        gains |= {"gate_up_proj": 4, "down_proj_bias": 2, "down_proj": 0.2}
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data = (
                2 if "q_norm" in name or "k_norm" in name else 1
            ) + 0.1 * weight.data.normal_()
        elif "sinks" in name:  # about a head's largest score
            weight.data = 6 + weight.data.normal_()
        else:
            weight.data = _random(
                *weight.shape, gain=next((g for k, g in gains.items() if k in name), 1)
            )
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(std=0.2)
    if not config.tie_word_embeddings:
        # As in real heads, a direction common to all tokens spreads the experts' norms.
        model.lm_head.weight.data += _random(HIDDEN, gain=8)
        model.lm_head.weight.data *= sharpness
    return model


def _write_by_hand(config, path):
    tensors = _random_model("Llama", {key: config[key] for key in COMMON}).state_dict()
    for layer in range(config.get("first_k_dense_replace", 0), config["num_hidden_layers"]):
        mlp = f"model.layers.{layer}.mlp."
        tensors = {name: weight for name, weight in tensors.items() if not name.startswith(mlp)}
        block = _deepseek_block if config["model_type"] == "deepseek" else _llama_moe_block
        tensors |= {mlp + name: weight for name, weight in block(config, layer).items()}
    tensors = {name: weight.bfloat16() for name, weight in tensors.items()}
    (path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    if config["model_type"] == "deepseek":
        save_file(tensors, path / "model.safetensors")
        (path / "configuration_deepseek.py").write_text(DEEPSEEK_REMOTE_CODE)
    else:
        for layer in range(config["num_hidden_layers"]):  # old transformers saved this buffer
            tensors[f"model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = torch.zeros(16)
        torch.save(tensors, path / "pytorch_model.bin")


def _swiglu(pattern, size):
    shapes = {"gate": (size, HIDDEN), "up": (size, HIDDEN), "down": (HIDDEN, size)}
    return {pattern.format(part): _random(*shape) for part, shape in shapes.items()}


def _llama_moe_block(config, layer):
    experts = config["num_experts"]
    tensors = {
        "gate.gate_network.0.weight": _random(experts, HIDDEN),
        "gate.gate_network.2.weight": _random(experts, experts, gain=3),
        "gate.weight_noise.weight": _random(experts, HIDDEN),
    }
    for expert, size in enumerate(config["size_experts"][layer]):
        tensors |= _swiglu(f"calculator.experts.weight_{{}}.{expert}", size)
    return tensors


def _deepseek_block(config, layer):
    size = config["moe_intermediate_size"]
    tensors = {"gate.weight": _random(config["n_routed_experts"], HIDDEN, gain=2)}
    for expert in range(config["n_routed_experts"]):
        tensors |= _swiglu(f"experts.{expert}.{{}}_proj.weight", size)
    return tensors | _swiglu("shared_experts.{}_proj.weight", size * config["n_shared_experts"])


def _byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: id_ for id_, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<pad>",
        pad_token="<pad>",
        chat_template=CHAT_TEMPLATE,
    )
