"""A vLLM worker extension that times each operator."""

from torch.profiler import ProfilerActivity, profile


class OpTimer:
    def start_timing_ops(self) -> None:
        self._op_profile = profile(activities=[ProfilerActivity.CPU])
        self._op_profile.start()

    def stop_timing_ops(self) -> dict[str, float]:
        """Seconds in each operator since the start, less those in the operators that it called."""
        self._op_profile.stop()
        seconds: dict[str, float] = {}
        for event in self._op_profile.events():
            if event.name.endswith("wait_tensor"):  # a compiled graph's wait for an all-reduce, which is counted below
                continue
            # A compiled graph's name ends in its hash, and gloo's all-reduce runs on another thread.
            name = "compiled kernels" if "CompiledFxGraph" in event.name else event.name
            spent = event.time_range.elapsed_us() if name == "gloo:all_reduce" else event.self_cpu_time_total
            seconds[name] = seconds.get(name, 0) + spent / 1e6
        return seconds
