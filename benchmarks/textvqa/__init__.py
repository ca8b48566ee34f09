"""TextVQA through AISBench, on stock vLLM and on ours. See docs/accuracy.md."""
