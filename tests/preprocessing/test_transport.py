"""From an engine to its workers, which are real processes here."""

import copy
import multiprocessing
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem

from vllm_ascend_vit.hosts.vllm.preprocessing import transport
from vllm_ascend_vit.media.compact import Normalisation, Patches

transport.install()


def field(patches, readers):
    pixels = torch.randint(256, (2, patches, 3, 2, 256), dtype=torch.uint8)
    item = Patches(pixels, [0, 1, 0], 2, Normalisation((1.0, 2.0, 3.0), (4.0, 5.0, 6.0)))
    return MultiModalFieldElem(data=transport.pack(item, readers), field=MultiModalBatchedField())


def open_files():
    links = [link.readlink() for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return sum("memfd:vllm-ascend-vit" in str(link) for link in links)


def read_in_a_worker(message, wanted):
    def check():
        pixels, *rest = transport.unpack(pickle.loads(message).data)
        same = np.array_equal(pixels, wanted.data[1]) and rest == list(transport.unpack(wanted.data)[1:])
        os._exit(not same)

    worker = multiprocessing.get_context("fork").Process(target=check)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


@pytest.fixture(autouse=True)
def _nothing_unread():
    yield
    while transport._unread:
        transport._unread.popitem()[0].close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_large_item_stays_in_shared_memory_until_every_worker_has_it():
    first = field(1000, readers=2)
    message = pickle.dumps(first)
    assert len(message) < 1000
    read_in_a_worker(message, first)
    pickle.dumps(field(1000, readers=2))
    assert open_files() == 2
    read_in_a_worker(message, first)
    pickle.dumps(field(1000, readers=2))
    assert open_files() == 2


@pytest.mark.parametrize(("patches", "readers"), [(1000, 0), (10, 2)], ids=["several machines", "small"])
def test_otherwise_it_is_in_the_message_and_outlives_the_buffer(patches, readers):
    sent, buffers = field(patches, readers), []
    message = pickle.dumps(sent, 5, buffer_callback=buffers.append)
    ring = [bytearray(buffer) for buffer in buffers]
    arrived = pickle.loads(message, buffers=ring)
    np.frombuffer(ring[0], np.uint8).fill(0)
    assert torch.equal(transport.unpack(arrived.data).pixels, sent.data[1])
    assert not open_files()


@pytest.mark.parametrize(("backend", "machines", "readers"), [("mp", 1, 4), ("mp", 2, 0), ("ray", 1, 0)])
def test_only_workers_on_the_engines_machine_share_its_memory(monkeypatch, backend, machines, readers):
    parallel = SimpleNamespace(distributed_executor_backend=backend, nnodes_within_dp=machines, world_size=4)
    assert transport.local_readers(SimpleNamespace(parallel_config=parallel)) == readers
    monkeypatch.setattr(transport, "_path_to", lambda _: "/proc/0/fd/0")  # as where they may not look
    assert transport.local_readers(SimpleNamespace(parallel_config=parallel)) == 0


def test_files_that_nobody_reads_are_bounded(monkeypatch):
    monkeypatch.setattr(transport, "_MOST_UNREAD_BYTES", 5 * 10**6)
    sizes = [len(pickle.dumps(field(1000, readers=2))) for _ in range(4)]
    assert [size > 10**6 for size in sizes] == [False, False, True, True]
    assert open_files() == 2


def test_vllm_does_not_upload_what_has_arrived():
    arrived = pickle.loads(pickle.dumps(field(10, readers=0)))
    (batched,) = arrived.field.reduce_data([arrived], device="meta")
    assert transport.unpack(batched).pixels.is_cpu


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_an_ordinary_field(duplicate):
    original = field(1000, readers=2)
    assert torch.equal(duplicate(original).data[1], original.data[1])
    assert not open_files()


@pytest.mark.parametrize("data", [torch.arange(3), [torch.arange(3), 1, 2], [1, torch.arange(3), 2], None])
def test_other_fields_are_pickled_as_ever(data):
    arrived = pickle.loads(pickle.dumps(MultiModalFieldElem(data=data, field=MultiModalBatchedField(keep_on_cpu=True))))
    assert repr(arrived.data) == repr(data)
    assert arrived.field.keep_on_cpu
