"""Tiny language models, whose tokens are single bytes."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMALL = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
KINDS = {
    "gpt2": {"max_position_embeddings": 64, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "llama": {"max_position_embeddings": 64, "intermediate_size": 24, "num_key_value_heads": 1},
    "bloom": {},
    "mamba": {"state_size": 4},
    "mixtral": {"intermediate_size": 8, "num_key_value_heads": 1, "num_local_experts": 3},
    "bert": {"intermediate_size": 24, "initializer_range": 0.5},
}


def tiny_language_model(folder, kind="gpt2"):
    """Only Llama's tokenizer has a start token apart from its end token."""
    symbols = ["<end>", "<start>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    start = "<start>" if kind == "llama" else "<end>"
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", bos_token=start)
    wrapped.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, **SMALL | KINDS[kind], bos_token_id=0, eos_token_id=0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)
