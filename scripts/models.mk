# Real servers for the other model families, sequence parallelism and portable sampling.

.PHONY: test-models

test-models: env env-vllm023 ## Serve each model family, sequence parallelism and portable sampling beside stock vLLM
	$(BIN)/python -m pytest $(or $(ARGS),tests/models)
