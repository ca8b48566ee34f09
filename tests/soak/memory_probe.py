"""A vLLM worker extension that reports a worker's memory."""

import gc

import psutil
import torch


class MemoryProbe:
    def memory(self):
        """Resident bytes, and the bytes of the tensors that Python holds."""
        gc.collect()
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}
        return {"resident": psutil.Process().memory_info().rss, "tensors": sum(storages.values())}
