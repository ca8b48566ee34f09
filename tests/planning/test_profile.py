import json
from math import inf, nan

import pytest

from vllm_ascend_vit.planning.profile import load_profile

# As users have stored it. Every later release must open this unchanged.
VERSION_1 = {
    "version": 1,
    "name": "two cards",
    "measured": True,
    "linear_flops": 3e14,
    "attention_flops": 1e14,
    "memory_bytes_per_second": 6e11,
    "link_bytes_per_second": {"2": 2e10, "4": 4e10},
    "collective_seconds": 4e-5,
    "launch_seconds": 1e-5,
    "overlap": True,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_version_1_opens_whole(tmp_path, encoding):
    (tmp_path / "p.json").write_text(json.dumps(VERSION_1), encoding=encoding)
    profile = load_profile(str(tmp_path / "p.json"))
    assert profile.model_dump(mode="json") == VERSION_1 | {"uneven_slowdown": 1}
    assert [profile.link_rate(ranks) for ranks in (2, 3, 16)] == [2e10, 3e10, 4e10]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(VERSION_1 | {"version": 2}), "version: Input should be 1"),
        (json.dumps(VERSION_1 | {"linear_flops": 0}), "linear_flops: Input should be greater than 0"),
        (json.dumps(VERSION_1 | {"linear_flops": inf}), "linear_flops: Input should be a finite number"),
        (json.dumps(VERSION_1 | {"launch_seconds": nan}), "launch_seconds: Input should be a finite number"),
        (json.dumps(VERSION_1 | {"link_bytes_per_second": {2: inf}}), "link_bytes_per_second: .* a finite number"),
        (
            json.dumps(VERSION_1 | {"uneven_slowdown": 0.5}),
            "uneven_slowdown: Input should be greater than or equal to 1",
        ),
        ("{", "Invalid JSON"),
        ('{"name": "caf\xe9"}', "Invalid JSON"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text, encoding="latin-1")
    with pytest.raises(ValueError, match=f"p.json is not a device profile: {message}"):
        load_profile(str(tmp_path / "p.json"))


def test_names():
    assert not load_profile("910B").measured
    with pytest.raises(ValueError, match="neither a file nor one of 910b, 910c"):
        load_profile("910z")
