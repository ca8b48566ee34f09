"""The tokens that a seeded request should get, from transformers and mmh3 alone, in float64."""

import struct

import mmh3
import torch
from scipy.stats import gumbel_r
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

# In vLLM's order.
WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "min_p": MinPLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
}


def noise(seed, position, vocab_size):
    keys = (struct.pack("<QII", seed % 2**64, position, token) for token in range(vocab_size))
    return torch.from_numpy(gumbel_r.isf([mmh3.hash(key, signed=False) / 2**32 for key in keys]))


@torch.no_grad()
def logits_of(model, prompt, tokens):
    """The logits from which each of `tokens` was chosen."""
    return model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].double()


def predict(model, prompt, tokens, options, allowed=None):
    """Each token, given those before it in `tokens`. Only the right sequence predicts itself."""
    predicted = []
    for index, scores in enumerate(logits_of(model, prompt, tokens)):
        scores = _processed(scores, prompt, tokens[:index], options, allowed, model.config.eos_token_id)
        if options["temperature"]:
            for name, warper in WARPERS.items():
                scores = warper(options[name])(None, scores[None])[0] if name in options else scores
            scores += noise(options["seed"], len(prompt) + index, len(scores))
        predicted.append(scores.argmax().item())
    return predicted


def _processed(scores, prompt, output, options, allowed, eos):
    if allowed:
        scores += torch.full_like(scores, -torch.inf).index_fill(0, torch.tensor(allowed), 0)
    for token, bias in options.get("logit_bias", {}).items():
        scores[token] += bias
    if len(output) < options.get("min_tokens", 0):
        scores[eos] = -torch.inf
    repetition = RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))
    scores = repetition(torch.tensor([prompt + output]), scores[None])[0]
    counts = torch.tensor(output, dtype=torch.long).bincount(minlength=len(scores))
    return scores - options.get("frequency_penalty", 0) * counts - options.get("presence_penalty", 0) * (counts > 0)
