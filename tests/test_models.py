import subprocess
import sys

import pytest
from transformers import Glm4vConfig, Qwen2_5OmniThinkerConfig, Qwen2VLConfig

from vllm_ascend_vit.hosts.transformers.random_tower import tower_config
from vllm_ascend_vit.models import BUILT_IN_SHAPES, shape_from_config


@pytest.mark.parametrize(
    "config", [Glm4vConfig().vision_config, Qwen2VLConfig().vision_config, Qwen2_5OmniThinkerConfig().audio_config]
)
def test_a_similar_tower_of_an_unknown_type_is_not_ours(config):
    with pytest.raises(ValueError, match=f"{config.model_type} is not a tower of a supported model"):
        shape_from_config(config)


@pytest.mark.parametrize("name", BUILT_IN_SHAPES)
def test_a_shape_comes_back_from_transformers_configuration(name):
    for shape in BUILT_IN_SHAPES[name]:
        assert shape_from_config(tower_config(shape)) == shape


def test_the_families_load_without_torch_or_a_host():
    program = "import sys, vllm_ascend_vit.models; print(*{'torch', 'transformers', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
