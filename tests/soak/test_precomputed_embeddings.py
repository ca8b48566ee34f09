"""Stock vLLM answers from `encode`'s file as it does from the pictures, by the code that the manual shows."""

import re
import subprocess
import sys

import pytest

from tests.support import tables
from tests.support.environments import ROOT, serve_on
from vllm_ascend_vit.tools.chat import chat_request
from vllm_ascend_vit.tools.server import STOCK

FLAGS = ["--enable-mm-embeds", "--dtype", "float32"]


def test_vllm_reads_tables_from_precomputed_embeddings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = {f"{index}.png": example for index, example in enumerate(tables.held_out(12))}
    for name, example in examples.items():
        example.picture.save(name)
    options = ["--model", tables.READER, "--ranks", "2", "--dtype", "float32", "--out", "photos.safetensors"]
    subprocess.run([sys.executable, "-m", "vllm_ascend_vit", "encode", *examples, *options], check=True, timeout=300)

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/encode.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if "def image_part" in block), manual := {})

    with serve_on("0.36", tables.READER, args=FLAGS, env=STOCK) as server:
        for name, example in examples.items():
            request = chat_request(example.question, logprobs=True)
            request["messages"][0]["content"].insert(0, manual["image_part"](name))
            (ours,) = server.post("/v1/chat/completions", **request)["choices"]
            (stock,) = server.chat(example.picture, example.question, logprobs=True)["choices"]
            assert ours["message"]["content"] == stock["message"]["content"] == example.answer
            assert logprobs(ours) == pytest.approx(logprobs(stock), abs=1e-3)


def logprobs(choice):
    return [token["logprob"] for token in choice["logprobs"]["content"]]
