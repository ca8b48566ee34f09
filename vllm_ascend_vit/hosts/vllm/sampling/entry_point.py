"""An entry point that exists in this process only.

vLLM has two ways to load a logits processor, and on 0.23 each has a price. An installed entry point moves every user
from model runner V2 to V1, whether the setting is on or not. `--logits-processors` makes every step of every request
wait for the previous step's tokens.
"""

import sys
from collections.abc import Iterable
from importlib.metadata import Distribution, DistributionFinder
from typing import Any, NoReturn

from vllm_ascend_vit import __version__

NAME = "vllm-ascend-vit-sampling"


def offer_entry_point(group: str, target: str) -> None:
    """It is listed after those of the installed packages."""
    sys.meta_path.append(_Finder(_InMemory(f"[{group}]\n{NAME} = {target}\n")))


class _InMemory(Distribution):
    def __init__(self, entry_points: str) -> None:
        self._files = {"METADATA": f"Name: {NAME}\nVersion: {__version__}\n", "entry_points.txt": entry_points}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> NoReturn:
        raise FileNotFoundError(f"{NAME} has no files")


class _Finder(DistributionFinder):
    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution

    def find_spec(self, *args: Any, **kwargs: Any) -> None:
        """It has no modules."""

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        return [self._distribution] if context is None or context.name in (None, NAME) else []
