"""From a request's images and videos to the tower's input: in vLLM's front end, and on the way to its workers."""

from importlib import import_module
from typing import Any

from vllm_ascend_vit.hosts.vllm import probes
from vllm_ascend_vit.hosts.vllm.report import PREPROCESSING, Outcome, report
from vllm_ascend_vit.models.family import VISION
from vllm_ascend_vit.validation import describe_error

_MODE = "hf"
_stock_renderers: dict[str, tuple[str, str]] = {}


def install() -> None:
    """Only a front end builds a renderer, so the processors of the engine and the workers stay vLLM's."""
    from vllm_ascend_vit.hosts.vllm.preprocessing import transport

    transport.install()
    renderers = probes.RENDERER_REGISTRY.renderers
    _stock_renderers.setdefault(_MODE, renderers[_MODE])
    renderers[_MODE] = __name__, build_renderer.__name__


def build_renderer(config: Any, *arguments: Any, **options: Any) -> Any:
    module, name = _stock_renderers[_MODE]
    renderer = getattr(import_module(module), name)
    try:
        if _takes_compact_patches(config):
            from vllm_ascend_vit.hosts.vllm.preprocessing.renderer import extend

            renderer = extend(renderer)
    except Exception as error:  # a broken installation or a changed vLLM can raise anything
        report({PREPROCESSING: Outcome.aside(f"loading it {describe_error(error)}")}, sums_up=False)
    return renderer(config, *arguments, **options)


def _takes_compact_patches(config: Any) -> bool:
    if not config.model_config.is_multimodal_model or VISION not in probes.tower_configs(config):
        return False
    return getattr(probes.get_model_architecture(config.model_config)[0], "takes_compact_patches", False)
