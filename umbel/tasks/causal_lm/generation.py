"""Having a language model write on from a prompt."""

from typing import Any

import torch

from umbel.common.seeding import seeded_globals


def continuation(model: Any, tokenizer: Any, opening: list[int], *, most: int, temperature: float, seed: int) -> str:
    """Return the text that the model writes after the tokens `opening`, up to any of its end tokens.

    It takes the likeliest tokens, or samples them with the `seed` if the `temperature` is above 0.
    """
    ends = _end_tokens(model, tokenizer)
    inputs = torch.tensor([opening], device=model.device)
    with seeded_globals("generate", seed, device=model.device):
        tokens = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=most,
            eos_token_id=ends,
            pad_token_id=ends[0],
            **({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}),
        )
    written = [token for token in tokens[0, len(opening) :].tolist() if token not in ends]
    return tokenizer.decode(written, skip_special_tokens=True)


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Return the tokenizer's end token and those of the model's generation settings, such as the end of a turn."""
    own = model.generation_config.eos_token_id
    return [tokenizer.eos_token_id, *([own] if isinstance(own, int) else own or [])]
