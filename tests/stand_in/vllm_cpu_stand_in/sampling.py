"""The sampler's kernels for vLLM 0.36, and what each version's CPU runner lacks for seeded sampling."""

from importlib import import_module

import torch

from vllm_cpu_stand_in.platform import HAS_STANDALONE_RUNNER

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


def _load_custom_processors():
    """The standalone runner's sampler has the same pipeline as the accelerators' one, but is given no plugins."""
    sampler_class = import_module("vllm.v1.worker.cpu.sampler").CPUSampler
    build = import_module("vllm.v1.worker.gpu.sample.logits_processor").build_custom_logits_processors
    stock_init = sampler_class.__init__

    def init(self, vllm_config, *args, **kwargs):
        stock_init(self, vllm_config, *args, **kwargs)
        self.logits_processors += build(vllm_config, self.req_states, is_pooling_model=False)

    sampler_class.__init__ = init


def _skip_generator_rewind():
    """After a partial prefill 0.23 rewinds a seeded request's generator, which raises on a CPU."""
    runner_class = import_module("vllm.v1.worker.cpu_model_runner").CPUModelRunner
    stock_bookkeeping = runner_class._bookkeeping_sync

    def bookkeeping(self, *args, **kwargs):
        generators, self.input_batch.generators = self.input_batch.generators, {}
        try:
            return stock_bookkeeping(self, *args, **kwargs)
        finally:
            self.input_batch.generators = generators

    runner_class._bookkeeping_sync = bookkeeping


if HAS_STANDALONE_RUNNER:
    _load_custom_processors()
else:
    _skip_generator_rewind()
