"""From a file to a tower's input: decoding, sampling, resizing and sound."""
