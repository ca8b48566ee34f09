"""Build stand-ins for the CANN libraries that torch_npu links to, so that it can be imported without CANN.

Nothing in them computes: every function reports failure. Run with the Python that has torch_npu:
    python link_stubs.py FOLDER
"""

import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

CANN_SYMBOL = re.compile(r"\bU ((?:acl|Hccl|Msprof|rt[A-Z]|_ZNK?2ge)\w+)$", re.MULTILINE)
RETURNS_TEXT = {"aclGetRecentErrMsg": "CANN is not installed", "aclrtGetSocName": "Ascend910B1"}
EMPTY_LIBRARIES = ("hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph")


def define(symbol: str) -> str:
    if symbol in RETURNS_TEXT:
        return f'const char *{symbol}(void) {{ return "{RETURNS_TEXT[symbol]}"; }}\n'
    return f"int {symbol}(void) {{ return 1; }}\n"


def build(library: Path, source: str) -> None:
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library], input=source, text=True, check=True)


def main(folder: Path) -> None:
    package = Path(str(distribution("torch_npu").locate_file("torch_npu")))
    binaries = [*package.glob("lib/*.so"), *package.glob("_C*.so")]
    undefined = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *binaries], text=True)
    folder.mkdir(parents=True, exist_ok=True)
    build(folder / "libascendcl.so", "".join(map(define, sorted(set(CANN_SYMBOL.findall(undefined))))))
    for name in EMPTY_LIBRARIES:
        build(folder / f"lib{name}.so", "")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
