# TextVQA through AISBench, which gets an environment of its own.

.PHONY: env-aisbench accuracy accuracy-gate accuracy-failures lock-aisbench

env-aisbench: .venv-aisbench/.requirements ## Build .venv-aisbench, for benchmarks/textvqa

# Each half spends most of its time importing on one core, so they run side by side.
accuracy: env env-aisbench ## Score stock vLLM and ours with AISBench on generated questions, and test the failure paths
	@$(MAKE) --no-print-directory --jobs 2 accuracy-gate accuracy-failures

accuracy-gate: env env-aisbench
	$(BIN)/python -m pytest --quiet --capture=no tests/accuracy/test_gate.py

accuracy-failures: env env-aisbench
	$(BIN)/python -m pytest --quiet tests/accuracy --ignore=tests/accuracy/test_gate.py

lock: lock-aisbench

lock-aisbench: | $(UV)
	$(UV) pip compile --quiet $(ARGS) --universal --python-version 3.11 --no-annotate --custom-compile-command 'make lock' \
		--excludes requirements/aisbench.excludes requirements/aisbench.in -o requirements/aisbench.txt

# numpy 1 has no wheels past Python 3.12.
.venv-aisbench/.requirements: requirements/aisbench.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python '>=3.11,<3.13' $(@D)
	$(UV) pip install --quiet --python $(@D) --no-deps -r $<
	cp scripts/fewer_collections.pth $(@D)/lib/python*/site-packages/
	touch $@
