# Long runs of real servers, and vLLM's features beside the plugin. docs/compatibility.md lists what they check.

.PHONY: test-soak test-changed-hosts

# The tests that need no server import vLLM, so they run once in each environment.
test-soak: env env-vllm023 ## Soak a server, and check vLLM's features beside the plugin
	$(BIN)/python -m pytest tests/soak --ignore=tests/soak/test_changed_hosts.py $(ARGS)
	.venv-vllm023/bin/python -m pytest tests/soak/test_features.py tests/soak/test_profiling.py $(ARGS)

test-changed-hosts: env ## Serve on a vLLM that was changed under the plugin, and expect stock's answers
	$(BIN)/python -m pytest tests/soak/test_changed_hosts.py $(ARGS)
