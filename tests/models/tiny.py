"""Models of one block, with random weights that are large enough for every layer to show in the logits.

Every token goes to both experts, so no rounding changes which ones it meets.
"""

import torch
import transformers

TOKENS = torch.tensor([[3, 14, 1, 5, 9, 2, 6]])
_COMMON = {"vocab_size": 16, "num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 4}
_COMMON |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None, "initializer_range": 0.09}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 128}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
CONFIGS = {
    "llama": _GROUPED,
    "gpt2": {"n_inner": 128, "n_positions": 16},
    "qwen3_moe": _GROUPED | _ROUTED | {"num_experts": 2},
    "mixtral": _GROUPED | {"num_local_experts": 2},
    "gpt_oss": _GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 2, "swiglu_limit": 2.0},
    "deepseek_v3": {
        **_ROUTED,
        **{"n_routed_experts": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
        **{"q_lora_rank": 128, "kv_lora_rank": 128, "num_key_value_heads": 4},
        **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32},
    },
    "deepseek_v4": {
        **_ROUTED,
        **{"n_routed_experts": 2, "head_dim": 32, "q_lora_rank": 128, "o_groups": 1, "o_lora_rank": 128},
        **{"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"], "qk_rope_head_dim": 16},
    },
}


def tiny(kind, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_COMMON | CONFIGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    config.architectures = [type(model).__name__]
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            x.data.normal_(std=0.1)
    return model.to(dtype)


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device), use_cache=False).logits[0].float().cpu()


def error(found, wanted):
    return (found - wanted).norm() / wanted.norm()
