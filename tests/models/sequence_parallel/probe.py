"""A vLLM worker extension that reports what really ran in a worker, and what it really sent."""

from collections import Counter

import torch
from vllm.compilation.counter import compilation_counter

from tests.support.wire import bytes_written


class Probe:
    def graphs_cut_into_pieces(self):
        return [compilation_counter.num_graphs_seen]  # the server would turn a bare number into text

    def start_watching(self):
        self._watcher = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
        self._watcher.start()
        self._written = bytes_written()

    def stop_watching(self):
        """The bytes sent, and how often each collective or compiled graph ran on each count of rows."""
        sent = bytes_written() - self._written
        self._watcher.stop()
        calls = Counter()
        for event in self._watcher.profiler.kineto_results.events():
            if event.name().startswith(("gloo:all_reduce", "vllm_ascend_vit::", "## Call CompiledFxGraph")):
                calls[event.name(), next((shape[-2] for shape in event.shapes() if len(shape) > 1), 0)] += 1
        return sent, [[*key, count] for key, count in calls.items()]
