"""The C++ extension. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension


def csrc(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in Path("csrc").rglob(pattern))


setup(
    ext_modules=[
        CppExtension(
            "vllm_ascend_vit._C",
            sources=csrc("*.cpp"),
            depends=csrc("*.h"),
            # LibTorch's stable ABI as of 2.10: one build loads on that torch and every later one.
            define_macros=[("TORCH_TARGET_VERSION", "0x020a000000000000")],
            # No -m flags: each kernel build names its own instruction set, and one is chosen at run time.
            # -g0 and -fno-wrapv undo flags inherited from Python's own build.
            extra_compile_args=["-std=c++20", "-O3", "-ffp-contract=fast", "-fvisibility=hidden", "-g0", "-fno-wrapv"],
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
