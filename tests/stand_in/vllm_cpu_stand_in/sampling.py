"""The sampler of vLLM 0.36. 0.23 samples in PyTorch already."""

import torch

__all__ = ["apply_logit_bias_cpu", "gumbel_sample_cpu"]


def apply_logit_bias_cpu(
    logits,
    expanded_idx_mapping,
    positions,
    num_allowed_token_ids,
    allowed_token_ids,
    num_logit_bias,
    logit_bias_token_ids,
    logit_bias,
    min_lens,
    num_stop_token_ids,
    restore_when_all_masked,
    stop_token_ids,
    check_all_masked_rows,
):
    """A request's `allowed_token_ids`, `logit_bias` and `min_tokens`, in place."""
    if check_all_masked_rows:
        raise NotImplementedError("The CPU stand-in does not support min_tokens together with structured output")
    for scores, row, position in zip(logits, expanded_idx_mapping.tolist(), positions.tolist(), strict=False):
        if count := num_allowed_token_ids[row]:
            scores += torch.full_like(scores, -torch.inf).index_fill_(0, allowed_token_ids[row, :count].long(), 0)
        if count := num_logit_bias[row]:
            scores[logit_bias_token_ids[row, :count]] += logit_bias[row, :count]
        if position + 1 < min_lens[row]:
            scores[stop_token_ids[row, : num_stop_token_ids[row]]] = -torch.inf


def gumbel_sample_cpu(logits, expanded_idx_mapping, temperature, seeds, positions, apply_temperature, *args, **kwargs):
    samples = logits.argmax(-1)
    for index, row in enumerate(expanded_idx_mapping.tolist()):
        if row >= 0 and temperature[row] > 0:
            # Seeded by request and position, so that all ranks draw the same token.
            generator = torch.Generator().manual_seed((int(seeds[row]) + int(positions[index])) % 2**63)
            scores = logits[index].float() / (temperature[row] if apply_temperature else 1)
            samples[index] = torch.multinomial(scores.softmax(-1), 1, generator=generator)
    return samples
