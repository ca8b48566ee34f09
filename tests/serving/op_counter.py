"""A vLLM worker extension that reports what really ran in a worker."""

import torch


class OpCounter:
    def start_counting_ops(self):
        self._op_profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        self._op_profiler.start()

    def stop_counting_ops(self):
        """How often each operator and compiled graph was called since the start."""
        self._op_profiler.stop()
        return {event.key: event.count for event in self._op_profiler.key_averages()}

    def runner_modules(self):
        return [base.__module__ for base in type(self.model_runner).__mro__]
