"""Finds the mixture-of-experts families of the installed transformers, and builds each small."""

import importlib
import re
from pathlib import Path

import torch
import transformers

MODELS = Path(transformers.__file__).parent / "models"
FAMILIES = sorted(
    file.parent.name
    for file in MODELS.glob("*/modeling_*.py")
    if re.search(rb"^class \w+Experts\(", file.read_bytes(), re.M)
)
# Whichever of these a family's configuration has. Limits are low enough to be reached.
_SMALL = {
    0: "num_kv_shared_layers num_nextn_predict_layers pad_token_id",
    0.5: "swiglu_limit",
    1: "bos_token_id first_k_dense_replace index_num_heads indexer_kv_heads mamba_n_groups "
    "n_group n_groups n_shared_experts num_dense_layers num_expert_group num_shared_experts "
    "topk_group",
    2: "decoder_layers decoder_sparse_step encoder_layers encoder_sparse_step eos_token_id moe_k "
    "moe_topk num_decoder_layers num_experts_per_tok num_experts_per_token num_layers "
    "num_sparse_decoder_layers num_sparse_encoder_layers top_k_experts zero_expert_num",
    4: "index_n_heads indexer_compress_ratio indexer_n_heads linear_num_heads "
    "linear_num_key_heads linear_num_value_heads moe_num_experts n_heads n_layers "
    "n_routed_experts num_attention_heads num_experts num_heads num_hidden_layers "
    "num_key_value_heads num_local_experts",
    16: "d_kv head_dim indexer_budget indexer_head_dim linear_head_dim linear_key_head_dim "
    "linear_value_head_dim mamba_chunk_size mamba_d_state qk_nope_head_dim qk_rope_head_dim "
    "v_head_dim",
    32: "expert_ffn_hidden_size index_head_dim kv_lora_rank moe_intermediate_size "
    "moe_shared_expert_intermediate_size q_lora_rank share_expert_dim "
    "shared_expert_intermediate_size shared_experts_intermediate_size "
    "shared_intermediate_size",
    64: "d_model hidden_size",
    96: "d_ff decoder_ffn_dim dense_intermediate_size encoder_ffn_dim ffn_hidden_size "
    "intermediate_size intermediate_size_mlp",
    128: "unpadded_vocab_size vocab_size vocab_size_per_layer_input",
}
SMALL = {name: value for value, names in _SMALL.items() for name in names.split()}


def _mrope(*section, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}
    return {"rope_parameters": rope | more}


SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "dots3_note": {"use_sliding_window": False},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 32], **_mrope(3, 3, 2)},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": _mrope(2, 1, 1, partial_rotary_factor=0.5),
    "glm5_next": {"qk_rope_head_dim": 0},
    "hy_v4_vl": _mrope(2, 3, 3),
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mistral4": {"head_dim": 32},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "nemotron_h": {
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "chunk_size": 8,
    },
    "step3p7": {"sliding_window": 8, "swiglu_limits": [0.5] * 4, "swiglu_limits_shared": [0.7] * 4},
    "zaya": {"num_experts_per_tok": 1},
}


def _text_model_class(family):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    for ending in ("ForCausalLM", "TextModel", "Model"):
        for name in module.__all__:
            if name.endswith(ending) and not re.search("PreTrained|Vision|Audio", name):
                return getattr(module, name)
    raise LookupError(family)


def small_model(family, **options):
    kind = _text_model_class(family)
    default = kind.config_class()
    changes = {name: value for name, value in SMALL.items() if name in vars(default)}
    config = kind.config_class(**changes | SPECIAL.get(family, {}))
    with torch.device("meta"):
        assert kind._from_config(config).num_parameters() < 2e7
    model = kind._from_config(config, dtype=torch.float32, **options)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if re.search("mlp|expert|router|ffn|feed_forward", name) and parameter.ndim > 1:
            parameter.normal_(std=0.15)
    return model.eval()


def outputs(model):
    """The logits, or the last hidden states of a model without a head."""
    tokens = torch.arange(3, 27).view(2, 12)
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, use_cache=False, **decoder)[0]
