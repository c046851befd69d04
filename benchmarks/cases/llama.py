"""Llama 3 at its published sizes, from the configuration alone."""

_SHARED = {"vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80, "num_attention_heads": 64}


def llama(sizes):
    """In float32, on the default device."""
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**_SHARED, **sizes))
