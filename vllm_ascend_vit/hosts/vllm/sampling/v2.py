"""The logits processor for model runner V2, from vLLM 0.35. It runs after the penalties and before temperature."""

from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from vllm_ascend_vit.hosts.vllm.sampling.draw import Draw, SeededProcessor, force_draws


class PortableSampling(SeededProcessor, LogitsProcessor):
    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._slots: list[Draw | None] = [None] * req_states.max_num_reqs

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._slots[req_idx] = Draw.of(sampling_params)
        return self._slots[req_idx] is not None

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        # Without speculative decoding, each request has one row.
        draws = {row: draw for row, slot in enumerate(ctx.idx_mapping_np.tolist()) if (draw := self._slots[slot])}
        if draws:
            force_draws(logits, draws, ctx.pos.long() + 1)
        return logits
