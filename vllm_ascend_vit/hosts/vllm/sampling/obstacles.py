"""When portable sampling would give wrong results, or none. Each function returns the reason, or None."""

from typing import Any

from vllm.config import VllmConfig

from vllm_ascend_vit.hosts.vllm.sampling.draw import SeededProcessor


def config_obstacle(config: VllmConfig) -> str | None:
    model = config.model_config
    if model.runner_type == "pooling":
        return None
    if config.speculative_config:
        return "speculative decoding is on"
    if model.logprobs_mode.startswith("processed"):
        return f"--logprobs-mode {model.logprobs_mode} would report the drawn token as certain; use a raw mode"
    if model.logits_processors:
        return "those in --logits-processors would run after the token is drawn"
    if getattr(config, "watermark_config", None):  # 0.23 has none
        return "watermarking needs to draw the tokens itself"
    if isinstance(config.additional_config, dict) and config.additional_config.get("enable_reduce_sample"):
        return "enable_reduce_sample leaves each rank a slice of the logits"
    # Only 0.23 has a choice of runner.
    if model.enable_prompt_embeds and not getattr(config, "use_v2_model_runner", True):
        return "with --enable-prompt-embeds, model runner V1 does not tell a logits processor the prompt's length"
    return None


def runner_obstacle(runner: Any) -> str | None:
    """Some runners and samplers ignore a processor's entry point, and say nothing."""
    sampler = getattr(runner, "sampler", None)
    if hasattr(runner, "input_batch") and hasattr(runner.input_batch, "logitsprocs"):
        processors = runner.input_batch.logitsprocs.all
    else:
        processors = getattr(sampler, "logits_processors", ())
    if any(isinstance(processor, SeededProcessor) for processor in processors):
        return None
    return f"{type(runner).__name__} with {type(sampler).__name__} runs no custom logits processors"
