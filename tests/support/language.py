"""Tiny language models, with tokenizers of single bytes or of a few words."""

import json
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import umbel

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


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")
CORPUS = ["system user assistant is the wound dry", "it is dry and it is clean", "be brief, any pain? none at night"]


def chat_tokenizer(kind="bytes", template=CHATML, **roles):
    """A tokenizer that merges letters into words: byte-level as GPT-2's, or in SentencePiece's way as Llama 2's."""
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = list(string.printable)
    trainer = trainers.BpeTrainer(special_tokens=list(MARKERS), initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(CORPUS, trainer)
    roles = roles or {"bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **roles)


def tiny_chat_model(folder, tokenizer=None, spread=0.3):
    """Save a random Llama with the tokenizer, and return the model."""
    tokenizer = tokenizer or chat_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=spread, **sizes, **ends)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def write_rows(rows, path="rows.jsonl"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path).resolve()


def tune(rows, task=None, changes=None):
    """Run one round on the model in the folder `model`. Unless `changes` set a rate, it learns nothing."""
    task = {"name": "causal-lm", "path": write_rows(rows), "pretrained_path": "model", "user_column": ""} | (task or {})
    still = {"rounds": 1, "clients.count": 1, "train.lr": 0, "evaluate.central": False, "simulation.engine": "local"}
    return umbel.simulate({"task": task}, overrides=still | {"train.device": "cpu"} | (changes or {}))
