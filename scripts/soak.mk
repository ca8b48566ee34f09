# Long runs of real servers, and vLLM's features beside the plugin. docs/compatibility.md lists what they check.

.PHONY: test-soak

# The tests that need no server import vLLM, so they run once in each environment.
test-soak: env env-vllm023 ## Soak a server, and check vLLM's features beside the plugin
	$(BIN)/python -m pytest tests/soak $(ARGS)
	.venv-vllm023/bin/python -m pytest tests/soak/test_features.py tests/soak/test_profiling.py $(ARGS)
