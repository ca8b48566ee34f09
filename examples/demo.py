"""Serve a small Qwen3-VL on two ranks and ask it about a picture. Run it with `make demo`."""

import re
import sys

from openai import OpenAI

from tests.support import tables
from tests.support.environments import ROOT
from vllm_ascend_vit.tools.chat import chat_request
from vllm_ascend_vit.tools.server import serve

PICTURE = ROOT / "outputs" / "demo.png"
SETTINGS = {"VLLM_ASCEND_VIT_PLAN": "shared", "VLLM_ASCEND_VIT_LOG_PLANS": "1"}
STATUS_LINE = re.compile(r"vllm-ascend-vit (?:\S+ is (?:partly )?on|is off): .*")
PLAN_LINE = re.compile(r"vllm-ascend-vit: rank .*")


def main() -> None:
    example = tables.held_out(len(tables.SHAPES), seed=3)[-1]  # the largest shape, with no number twice
    PICTURE.parent.mkdir(exist_ok=True)
    example.picture.save(PICTURE)

    print("Starting `vllm serve -tp 2` on the CPU, which takes about a minute.")
    print("The model is a tiny test Qwen3-VL, trained only on generated pictures of tables.", flush=True)
    with serve(tables.READER, tp=2, env=SETTINGS) as server:
        startup_log = server.log
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        reply = client.chat.completions.create(**chat_request(example.picture, example.question))
        plans = sorted(PLAN_LINE.findall(server.log[len(startup_log) :]))
    answer = reply.choices[0].message.content

    print(*STATUS_LINE.findall(startup_log), sep="\n")
    print(f"\nThe picture, saved as {PICTURE.relative_to(ROOT)}, shows:\n")
    for row in example.numbers:
        print("   ", *map(tables.spell, row))
    print(f"\nQuestion: {example.question}\nAnswer:   {answer}\n")
    print("So small a picture would run whole on one rank; VLLM_ASCEND_VIT_PLAN=shared made the ranks share it:")
    print(*plans, sep="\n")

    if answer != example.answer:
        sys.exit(f"The answer should have been {example.answer}.")
    if not plans:
        sys.exit("The plugin did not run.")


if __name__ == "__main__":
    main()
