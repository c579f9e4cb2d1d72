"""Name tables: from our modules to the hub's tensors. `#` is a layer number; several names are fused into one."""

Table = dict[str, str | tuple[str, ...]]


def nested(ours: str, theirs: str, table: Table) -> Table:
    return {
        ours + name: theirs + source if isinstance(source, str) else tuple(theirs + part for part in source)
        for name, source in table.items()
    }


def decoder_names(body: str, unembedding: str) -> Table:
    layer: Table = {
        "attention_norm": "input_layernorm",
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": "mlp.down_proj",
    }
    table: Table = {"embedding": "embed_tokens", "head.norm": "norm", **nested("layers.#.", "layers.#.", layer)}
    return {**nested("decoder.", body, table), "decoder.head.unembedding": unembedding}


def vision_names(prefix: str, differences: Table | None = None) -> Table:
    layer: Table = {
        "attention_norm": "layer_norm1",
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": "self_attn.out_proj",
        "mlp_norm": "layer_norm2",
        "mlp.up": "mlp.fc1",
        "mlp.down": "mlp.fc2",
    }
    table: Table = {
        "embedding": "embeddings.patch_embedding",
        "embedding.class_token": "embeddings.class_embedding",
        "embedding.positions": "embeddings.position_embedding.weight",
        "embedding.norm": "pre_layrnorm",
        "norm": "post_layernorm",
        **nested("layers.#.", "encoder.layers.#.", layer),
    }
    return nested("vision.", prefix, table | (differences or {}))
