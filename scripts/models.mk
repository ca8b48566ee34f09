# Real servers for the other model families, sequence parallelism and portable sampling.

.PHONY: test-models test-models-short

test-models: env env-vllm023 ## Serve each model family, sequence parallelism and portable sampling beside stock vLLM
	$(BIN)/python -m pytest $(or $(ARGS),tests/models)

test-models-short: env env-vllm023 ## The part of test-models that CI has time for
	$(BIN)/python -m pytest tests/models -k "not 0.36 or smollm2 or sampling or test_stock.py or qwen3_5_moe"
