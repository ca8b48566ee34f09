"""Our tower against transformers', layer by layer."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from hashlib import blake2b
from math import inf
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vllm_ascend_vit.devices import device_for
from vllm_ascend_vit.hosts.transformers import VisionTower
from vllm_ascend_vit.hosts.transformers.adapter import Adapter
from vllm_ascend_vit.hosts.transformers.checkpoint import load_tower
from vllm_ascend_vit.hosts.transformers.config import Model
from vllm_ascend_vit.hosts.transformers.stock import trace_stock
from vllm_ascend_vit.models.family import VISION
from vllm_ascend_vit.planning.plan import Grid
from vllm_ascend_vit.settings import Mode, settings
from vllm_ascend_vit.tools.checking.comparison import Comparison, Layer, error_of, rows_are_misplaced
from vllm_ascend_vit.tools.ranks import Rank
from vllm_ascend_vit.tower.parts import Tap

SKETCH_SIZE = 128

Trace = dict[str, Tensor]
"""Each layer's result, one row a token, in the order in which the layers run."""


class TowerCheck:
    """Lives on a rank. Rank 0 also runs transformers, and does the comparing."""

    def __init__(self, rank: Rank, model: Model, which: str, dtype: torch.dtype) -> None:
        self._rank, self._stock = rank, load_tower(model, dtype, rank.device, which)
        adapter = Adapter(self._stock, rank.group)
        self._paths = {"host's layers" if which == VISION else "audio encoder": adapter}
        if which == VISION:
            self._paths["VisionTower"] = VisionTower(deepcopy(self._stock), rank.group).adapter
        self.kernels = {name: str(adapter.setup().kernels) for name, adapter in self._paths.items()}
        self._shape = shape = adapter.runner.shape
        size = shape.width * shape.merge_unit
        projection = torch.randn(size, SKETCH_SIZE, generator=torch.Generator().manual_seed(0)) / size**0.5
        self._projection = projection.to(rank.device)
        if rank.index == 0:
            device_for(rank.device).use_full_float32()
            exact = dtype == torch.float32
            self._exact = self._stock if exact else load_tower(model, torch.float32, rank.device, which)

    def _sketch(self, patches: Tensor) -> Tensor:
        """A random projection keeps relative errors. The patches of all 27 blocks could take many gigabytes."""
        return (patches.reshape(-1, len(self._projection)).float() @ self._projection).to(patches.dtype)

    def _trace(self, embeddings: Tensor, sketches: list[Tensor]) -> Trace:
        merged, *deepstack = embeddings.cpu().split(self._shape.out_size, dim=1)
        trace = {}
        for block, sketch in enumerate(sketches):
            trace[f"block {block}"] = sketch.cpu()
            if block in self._shape.deepstack:
                level = self._shape.deepstack.index(block)
                trace[f"deepstack merger {level}"] = deepstack[level]
        return trace | {"merger": merged}

    @torch.no_grad()
    def prepare(self, values: Tensor, grids: list[Grid]) -> None:
        """A step of its own, since the other ranks would time out if they waited for it in a collective."""
        self._values, self._grids = values, grids
        self._tokens = [self._shape.patches(grid) // self._shape.merge_unit for grid in grids]
        if self._rank.index == 0:
            self._truth = stock = self._trace(*trace_stock(self._exact, values, grids, self._sketch))
            if self._exact is not self._stock:
                stock = self._trace(*trace_stock(self._stock, values, grids, self._sketch))
            # Stock may be lucky on one small picture, so its error counts as no less than over the whole batch.
            self._stock_errors = {
                name: [max(error, error_of(rows, self._truth[name])) for error in self._errors(name, rows)]
                for name, rows in stock.items()
            }

    def _errors(self, name: str, rows: Tensor) -> Iterator[float]:
        """For each picture: a fault that spoils only a small one would be lost in the batch's mean."""
        return map(error_of, rows.split(self._tokens), self._truth[name].split(self._tokens))

    def _worst_picture(self, name: str, rows: Tensor) -> Layer:
        pictures = zip(self._errors(name, rows), self._stock_errors[name], self._tokens, strict=True)
        return max((Layer(name, *picture) for picture in pictures), key=lambda layer: layer.error / layer.limit)

    def compare(self, subject: str) -> list[Comparison]:
        comparisons = []
        for path, adapter in self._paths.items():
            for mode in self._use_each_plan(adapter):
                layers = self._judge(self._run(adapter))
                comparisons.append(Comparison(subject, f"{path}, {mode} plan", layers))
        return comparisons

    def _use_each_plan(self, adapter: Adapter) -> Iterator[Mode]:
        """The user's plan, then all frames shared if that differs: small pictures would otherwise never be."""
        runner, seen = adapter.runner, []
        for mode in (settings().plan, "shared"):
            runner.settings = settings().model_copy(update={"plan": mode})
            if (plan := runner.plan(adapter.setup(), self._grids)) not in seen:
                seen.append(plan)
                yield mode

    def _run(self, adapter: Adapter) -> Trace:
        """A tap ends the fusion of a sum with the next norm, so the embeddings come from a run that has none."""
        taps = [Tap(block, SKETCH_SIZE, self._sketch) for block in range(self._shape.depth)]
        sketches = adapter(self._values, self._grids, taps)[:, self._shape.embedding_size :].cpu()
        return self._trace(adapter(self._values, self._grids), list(sketches.split(SKETCH_SIZE, dim=1)))

    def _judge(self, ours: Trace) -> tuple[Layer, ...]:
        agreed = self._same_on_all_ranks(ours)
        if self._rank.index:
            return ()
        layers = [self._worst_picture(name, rows) for name, rows in ours.items()]
        # Every layer is seen through the gather, so a fault there looks like one in the first block.
        first = layers[0]
        if first.departs and rows_are_misplaced(ours[first.name], self._truth[first.name], first.limit):
            layers.insert(0, replace(first, name="gather (tokens out of order)"))
        if not agreed:
            layers.append(replace(layers[-1], name="gather (the ranks' results differ)", error=inf))
        return tuple(layers)

    def _same_on_all_ranks(self, trace: Trace) -> bool:
        digest = blake2b()
        for rows in trace.values():
            digest.update(rows.contiguous().view(torch.uint8).numpy().data)
        digests: list[Any] = [None] * self._rank.count
        dist.all_gather_object(digests, digest.digest(), group=self._rank.group)
        return len(set(digests)) == 1
