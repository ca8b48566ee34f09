"""The probe, on a worker that compiles as accelerators do: cut into pieces at each attention.

vLLM's CPU platform turns that mode into one whole graph, so importing this module turns it back. The pieces run op by
op, since the passes that vLLM adds to Inductor need CUDA's operators.
"""

from vllm.config import CompilationMode
from vllm_cpu_stand_in.worker import StandInWorker

from tests.models.sequence_parallel.probe import Probe

__all__ = ["Probe"]

_load_model = StandInWorker.load_model


def _load_piecewise(self, *arguments, **options):
    config = self.vllm_config.compilation_config
    config.mode, config.backend, config.splitting_ops = CompilationMode.VLLM_COMPILE, "eager", None
    config.set_splitting_ops_for_v1(self.vllm_config.parallel_config.all2all_backend)
    config.pass_config.fuse_norm_quant = config.pass_config.fuse_act_quant = False
    config.compile_sizes = []
    return _load_model(self, *arguments, **options)


StandInWorker.load_model = _load_piecewise
