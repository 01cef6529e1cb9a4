"""A Transformer's sizes, given by hand or counted from a Hugging Face config."""

from typing import Any, NamedTuple


class Model(NamedTuple):
    """Each but the last is a number of parameters."""

    parameters: int
    embeddings: int
    """Those of the embeddings and the head, which are gathered exactly."""
    active: int
    """Those that compute for one token."""
    trainable: int
    layers: int


def usual_layers(parameters: int) -> int:
    """Assume 12 * width**2 parameters in each layer, and a width of 128 * layers."""
    return max(1, round(float((parameters / 12 / 128**2) ** (1 / 3))))


def of_config(config: Any) -> Model:
    """Count a decoder's matrices. Building it with transformers would take far longer."""
    if not isinstance(config, dict):
        raise ValueError("it holds no JSON object")
    config = (
        config | config["text_config"] if isinstance(config.get("text_config"), dict) else config
    )
    if config.get("is_encoder_decoder"):
        raise ValueError("it describes an encoder with a decoder")

    def size(names: str, default: int | None = None) -> int:
        for name in names.split():
            if (value := config.get(name)) is not None:
                if type(value) is not int or not 0 <= value < 1 << 31:
                    raise ValueError(f"its {name} is {value!r}, and not a size")
                return value
        if default is None:
            raise ValueError(f"it has no {names.split()[0]}")
        return default

    width, layers = size("hidden_size n_embd d_model"), size("num_hidden_layers n_layer n_layers")
    heads = size("num_attention_heads n_head n_heads")
    if not width * layers * heads:
        raise ValueError("its width, layers or heads are zero")
    if latent := size("kv_lora_rank", 0):  # DeepSeek's attention.
        plain, rotary, value = map(size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        rank, queries = size("q_lora_rank", 0), heads * (plain + rotary)
        attention = rank * (width + queries) or width * queries
        attention += width * (latent + rotary + heads * value) + latent * heads * (plain + value)
    else:
        shared = size("num_key_value_heads", 1 if config.get("multi_query") else heads)
        attention = 2 * width * size("head_dim", width // heads) * (heads + shared)

    is_gated = "rms_norm_eps" in config or config.get("hidden_act") == "silu"
    a_unit = width * (3 if is_gated else 2)
    hidden = size("intermediate_size n_inner ffn_dim", 4 * width)
    experts = size("num_local_experts num_experts n_routed_experts moe_num_experts", 0)
    if experts <= 1 and (unknown := _key_of_experts(config)):
        raise ValueError(f"it has experts in a layout that is not known ({unknown})")
    first = size("first_k_dense_replace moe_layer_start_index", 0)
    every = size(
        "decoder_sparse_step interleave_moe_layer_step expert_layer_period moe_layer_interval", 1
    )
    sparse = max(layers - first, 0) // max(every, 1) if experts > 1 else 0
    expert = size("moe_intermediate_size", hidden)
    hidden = size("intermediate_size_mlp", hidden)  # Llama 4's, which also has one shared expert.
    common = size("n_shared_experts moe_num_shared_experts", "intermediate_size_mlp" in config)
    always = size("shared_expert_intermediate_size", common * expert)
    table = size("vocab_size") * width
    embeddings = table * (1 if config.get("tie_word_embeddings", True) else 2)
    embeddings += size("n_positions", 0) * width
    dense = layers * attention + a_unit * ((layers - sparse) * hidden + sparse * always)
    parameters = embeddings + dense + sparse * experts * (a_unit * expert + width)
    idle = sparse and sparse * max(experts - size("num_experts_per_tok moe_k"), 0) * a_unit * expert
    return Model(parameters, embeddings, parameters - idle, parameters, layers)


def _key_of_experts(config: dict[str, Any]) -> str | None:
    """Return the name of a setting that seems to count several, also one level down."""
    for part in (config, *(each for each in config.values() if isinstance(each, dict))):
        for name, value in part.items():
            if name.endswith("experts") and type(value) is int and value > 1:
                return str(name)
    return None
