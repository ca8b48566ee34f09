"""Which of a model's parts become ours. It stays stock until its weights are in and each part has matched vLLM's."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group

from vllm_ascend_vit import PREFIX
from vllm_ascend_vit.devices.gpu import Gpu
from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.hosts.vllm.ascend_quantisation import keep_layers_whole
from vllm_ascend_vit.hosts.vllm.attention_comparison import adopt_mrope
from vllm_ascend_vit.hosts.vllm.consensus import StandAside, roll_call, together
from vllm_ascend_vit.hosts.vllm.flash import loaded_flash
from vllm_ascend_vit.hosts.vllm.obstacles import tower_obstacle
from vllm_ascend_vit.hosts.vllm.preprocessing.arrival import reaches_tower_untouched, stock_inputs
from vllm_ascend_vit.hosts.vllm.report import MROPE, PREFILL, TOWER, Outcome, report
from vllm_ascend_vit.hosts.vllm.tower import Tower, WorstCase, towers_of
from vllm_ascend_vit.hosts.vllm.tower_comparison import compare_tower
from vllm_ascend_vit.hosts.vllm.whole_weights import ask_for_whole_weights
from vllm_ascend_vit.models.family import VISION
from vllm_ascend_vit.settings import settings
from vllm_ascend_vit.validation import describe_error

logger = logging.getLogger(__name__)


class Takeover:
    """Not a module, so that vLLM's loaders never see it. All ranks of the group make the same calls."""

    def __init__(self, vllm_config: VllmConfig, text_only: bool) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.towers: dict[str, Tower] = {}
        self._config, self._text_only = vllm_config, text_only
        self._model: Any = None
        self._worst_case: WorstCase | None = None
        self._waiting = ExitStack()
        self._has_placeholder_weights = self._tower_unpacks = False

    @contextmanager
    def building(self, model: Any) -> Iterator[None]:
        """Around the model's own constructor."""
        self._model = model
        roll_call(self._config)
        with ExitStack() as changes:
            if not self._text_only:
                self._prepare_for_towers(changes)
            yield
        if (min_tokens := settings().sp_min_tokens) is not None:
            self.outcomes[PREFILL] = _shard_prefill(model, self._config, min_tokens)
        if self._text_only:
            return self._report()
        if TOWER not in self.outcomes:
            for module in towers_of(model, self._config).values():
                keep_layers_whole(module)
        for module in model.modules():
            for query in filter(partial(hasattr, type(module)), probes.KV_CACHE_QUERIES):
                self._before_next_call(module, query, self.settle)
        # An instance that only encodes has no cache to ask about.
        self._before_next_call(model, "embed_multimodal", partial(self.settle, in_time_for_graphs=False))

    def _prepare_for_towers(self, changes: ExitStack) -> None:
        try:
            with together("probing vLLM"):
                Gpu.host_flash = staticmethod(loaded_flash)
                if obstacle := tower_obstacle(self._config):
                    raise StandAside(obstacle)
                ask_for_whole_weights(self._config, changes)
        except StandAside as reason:
            changes.close()
            self.outcomes[TOWER] = Outcome.aside(str(reason))

    def _before_next_call(self, owner: Any, method: str, action: Callable[[], None]) -> None:
        """Whichever of the watched methods is called first puts all of them back."""

        def watched(*arguments: Any, **options: Any) -> Any:
            if vars(owner).get(method) is watched:  # a caller may have kept hold of it
                action()
            return getattr(type(owner), method)(owner, *arguments, **options)

        vars(owner)[method] = watched
        self._waiting.callback(vars(owner).pop, method)

    @torch.no_grad()
    def settle(self, in_time_for_graphs: bool = True) -> None:
        """Once the weights have loaded."""
        self._waiting.close()
        start = perf_counter()
        if TOWER not in self.outcomes:
            self._adopt_towers()
        self.outcomes[MROPE] = _outcome_of(adopt_mrope, self._model, self._config, in_time_for_graphs)
        probes.key_compiled_graphs_on(f"{PREFIX}FUSED_MROPE", self.outcomes[MROPE].ours)
        logger.debug("vllm-ascend-vit checked its parts in %.2f s", perf_counter() - start)
        self._report()

    def _adopt_towers(self) -> None:
        modules = towers_of(self._model, self._config)
        if not modules:
            self.outcomes[TOWER] = Outcome(False, "its inputs are turned off")
            return
        self._model.use_data_parallel = False  # or vLLM would deal the images out before they reach us
        self._has_placeholder_weights = self._config.load_config.load_format == "dummy"
        for name, module in modules.items():
            self.outcomes[name] = _outcome_of(self._adopt_tower, name, module)
        self._model.use_data_parallel = TOWER not in self.towers

    def _adopt_tower(self, name: str, module: Any) -> Outcome:
        with together("reading vLLM's tower"):
            tower = Tower(name, module, self._config)
            self._worst_case = self._worst_case or WorstCase(self._config)
        with together("the self-check", ValueError):  # a bad setting is the user's to correct
            if obstacle := tower.setup.kernels.obstacle(module.device):
                raise StandAside(obstacle)
        self._has_placeholder_weights |= not compare_tower(self._model, tower, self._config)
        if name == TOWER:
            self._tower_unpacks = reaches_tower_untouched(self._model, module, tower.runner.shape.patch_values)
        self.towers[name] = tower
        tower.install(self._worst_case)
        return Outcome(True, f"{tower.runner.ranks} rank(s), {tower.setup.kernels}")

    def as_stock_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return stock_inputs(inputs, getattr(self._model, VISION, None), self._tower_unpacks and TOWER in self.towers)

    def expect_new_weights(self) -> None:
        """Placeholder weights can hide a difference, so the towers are compared again on the first real ones."""
        if self._has_placeholder_weights:
            self._has_placeholder_weights = False
            self._before_next_call(self._model, "embed_multimodal", self._compare_again)

    @torch.no_grad()
    def _compare_again(self) -> None:
        self._waiting.close()
        for name, tower in list(self.towers.items()):
            try:
                compare_tower(self._model, tower, self._config)
            except StandAside as reason:
                self.towers.pop(name).remove()
                self._model.use_data_parallel = TOWER not in self.towers
                self.outcomes[name] = Outcome.aside(f"{reason}, with the new weights")
                self._report()

    def _report(self) -> None:
        leads_stage = get_tp_group().is_first_rank
        leads_model = leads_stage and get_pp_group().is_first_rank
        if leads_model and (caution := probes.untested(vllm.__version__)):
            logger.warning("vllm-ascend-vit: %s", caution)
        report(self.outcomes, warns=leads_stage, sums_up=leads_model)


def _outcome_of(adopt: Callable[..., Outcome], *arguments: Any) -> Outcome:
    try:
        return adopt(*arguments)
    except StandAside as reason:
        return Outcome.aside(str(reason))


def _shard_prefill(model: Any, vllm_config: VllmConfig, min_tokens: int) -> Outcome:
    try:
        from vllm_ascend_vit.hosts.vllm.sequence_parallel import shard_long_steps
    except ImportError as error:
        return Outcome.aside(f"no sequence parallelism: importing it {describe_error(error)}")
    ours, detail = shard_long_steps(model, vllm_config, min_tokens)
    return Outcome(ours, detail, stood_aside=not ours)
