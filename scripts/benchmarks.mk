.PHONY: env-bench

# Without its dependencies OpenVINO has no telemetry package, and so reports nothing.
env-bench: env ## Add OpenVINO to .venv, for benchmarks/tower.py
	$(UV) pip install --quiet --python .venv --no-deps openvino==2026.5.0
