.PHONY: test-installs

test-installs: env ## Install the wheel, the sdist and the git repository into clean environments, and run each
	$(BIN)/python -m pytest tests/installs $(ARGS)
