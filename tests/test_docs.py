import re
from pathlib import Path

import pytest

from vllm_ascend_vit.settings import PREFIX, VARIABLES

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_python_examples_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    names = {}
    for example in examples:
        exec(example, names)
    assert names["embeddings"].shape[0] == 12
    assert names["query"].shape == (7, 32 * 128)


def test_every_setting_is_documented():
    rows = re.findall(r"^\| `([A-Z][A-Z_]*[A-Z])` \|", (ROOT / "docs/serving.md").read_text(), re.MULTILINE)
    assert [PREFIX + name for name in rows] == list(VARIABLES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
