"""The servers that these tests start."""

from typing import NamedTuple

from tests.models.families.prompts import prompts_for
from tests.serving.recording import record_prompts
from tests.support.families import ORIGINAL_ASR, family_checkpoint, family_tokenizer
from vllm_ascend_vit.tools.server import STOCK

VOCABULARY = len(family_tokenizer())
# Two ranks can't split three heads. Stock vLLM would refuse to start that vision tower.
UNEVEN_HEADS = {
    "qwen2_5_vl": {"vision": {"num_heads": 3, "hidden_size": 3 * 80}},
    "qwen3_omni_moe": {"audio": {"encoder_attention_heads": 3, "d_model": 3 * 64}},
}


class Setup(NamedTuple):
    """A server with the plugin on two ranks, or a stock one on one."""

    version: str
    layout: str
    compiled: bool = False
    stock: bool = False

    def __str__(self):
        return f"{self.version}-{self.layout}{'-compiled' * self.compiled}{'-stock' * self.stock}"

    @property
    def reference(self):
        """In float32, ranks and compilation change only the rounding.

        Only for Qwen3.5 do the stock versions agree. They differ on Qwen2.5-VL's videos, on Qwen3-Omni's pictures,
        and on Qwen3-ASR's prompts with several recordings.
        """
        return Setup("0.36" if self.family == "qwen3_5" else self.version, self.layout, stock=True)

    @property
    def family(self):
        return "qwen3_asr" if self.layout == ORIGINAL_ASR else self.layout

    @property
    def prompts(self):
        return prompts_for(self.family)


# Qwen3.5's two forms differ only in their language model's MLP, so 0.23 takes one of them.
SETUPS = [
    Setup("0.36", "qwen3_5", compiled=True),
    Setup("0.36", "qwen3_5_moe"),
    Setup("0.36", "qwen2_5_vl"),
    Setup("0.36", "qwen3_omni_moe"),
    Setup("0.36", "qwen3_asr"),
    Setup("0.23", "qwen3_5"),
    Setup("0.23", "qwen2_5_vl"),
    Setup("0.23", "qwen3_omni_moe"),
    Setup("0.23", ORIGINAL_ASR),
]


def checkpoint_for(folder, layout):
    return family_checkpoint(folder, layout, **UNEVEN_HEADS.get(layout, {}))


def record(checkpoint, setup):
    env = STOCK if setup.stock else {"VLLM_ASCEND_VIT_PLAN": "shared", "VLLM_ASCEND_VIT_LOG_PLANS": "1"}
    options = {"env": env, "tp": 1 if setup.stock else 2, "compiled": setup.compiled}
    return record_prompts(checkpoint, setup.version, setup.prompts, VOCABULARY, **options)
