"""The sampler of vLLM 0.36. 0.23 samples in PyTorch already."""

import torch

__all__ = ["gumbel_sample_cpu"]


def gumbel_sample_cpu(logits, expanded_idx_mapping, temperature, seeds, positions, apply_temperature, *args, **kwargs):
    samples = logits.argmax(-1)
    for index, row in enumerate(expanded_idx_mapping.tolist()):
        if row >= 0 and temperature[row] > 0:
            # Seeded by request and position, so that all ranks draw the same token.
            generator = torch.Generator().manual_seed((int(seeds[row]) + int(positions[index])) % 2**63)
            scores = logits[index].float() / (temperature[row] if apply_temperature else 1)
            samples[index] = torch.multinomial(scores.softmax(-1), 1, generator=generator)
    return samples
