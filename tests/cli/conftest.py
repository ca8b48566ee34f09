import sys
from typing import NamedTuple

import pytest

from vllm_ascend_vit.cli import main


class Ran(NamedTuple):
    code: int
    out: str
    error: str


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the real entry point in this process, which saves importing torch again."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vllm-ascend-vit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, error = capsys.readouterr()
        code = ended.value.code
        return Ran(1, out, error + code) if isinstance(code, str) else Ran(code or 0, out, error)

    return run
