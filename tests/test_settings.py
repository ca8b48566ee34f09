import subprocess
import sys

import pytest

from vllm_ascend_vit.settings import Settings, misspellings, settings


@pytest.mark.parametrize(
    ("text", "value"),
    [("0", False), ("false", False), ("OFF", False), (" No ", False), ("1", True), ("On", True), ("", True)],
)
def test_usual_spellings(set_settings, text, value):
    set_settings(ENABLE=text)
    assert settings().enable is value


def test_the_switch_also_takes_required(set_settings):
    set_settings(ENABLE="Required")
    assert settings().enable == "required"


def test_a_variable_that_is_no_setting_gets_one_warning(set_settings, monkeypatch):
    warnings = []
    monkeypatch.setattr("vllm_ascend_vit.settings.logger.warning", lambda text, *values: warnings.append(text % values))
    set_settings(ENABLED="0")
    assert settings().enable is settings().enable is True
    assert warnings == [
        "vllm-ascend-vit: VLLM_ASCEND_VIT_ENABLED is not a setting; did you mean VLLM_ASCEND_VIT_ENABLE?"
    ]


@pytest.mark.parametrize("service", ["", "CANARY_", "QWEN3_8B_"])
def test_what_kubernetes_sets_for_a_service_gets_none(set_settings, service):
    links = [f"PORT_8000_{kind}{end}" for kind in ("TCP", "UDP", "SCTP") for end in ("", "_PROTO", "_PORT", "_ADDR")]
    names = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP_METRICS", "PORT", *links]
    set_settings(**{service + name: "x" for name in names}, PORTABLE="1")
    assert [message.split()[0] for message in misspellings()] == ["VLLM_ASCEND_VIT_PORTABLE"]
    assert settings() == Settings()


def test_plan_budget_and_pins(set_settings):
    set_settings(PLAN="Shared", PATCH_BUDGET="4096", KERNELS="attention=cpp, mrope = reference")
    assert (settings().plan, settings().patch_budget) == ("shared", 4096)
    assert settings().kernels == {"attention": "cpp", "mrope": "reference"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"ENABLE": "maybe"}, "VLLM_ASCEND_VIT_ENABLE=maybe: Input should be a valid boolean"),
        ({"PLAN": "ring"}, "VLLM_ASCEND_VIT_PLAN=ring: Input should be 'auto', 'whole' or 'shared'"),
        ({"PATCH_BUDGET": "0"}, "VLLM_ASCEND_VIT_PATCH_BUDGET=0: Input should be greater than or equal to 4"),
        ({"KERNELS": "cpp"}, "VLLM_ASCEND_VIT_KERNELS=cpp: expected OP=CANDIDATE"),
        ({"KERNELS": "atention=cpp"}, "VLLM_ASCEND_VIT_KERNELS=atention=cpp: Input should be 'attention'"),
    ],
)
def test_bad_settings_are_named_in_one_line(set_settings, values, message):
    set_settings(**values)
    with pytest.raises(ValueError, match="VLLM_ASCEND_VIT_") as error:
        settings()
    assert str(error.value).startswith(message)
    assert "\n" not in str(error.value)


def test_the_public_names_import_neither_vllm_nor_torch_npu():
    program = (
        "import sys, vllm_ascend_vit; assert 'torch' not in sys.modules;"
        "from vllm_ascend_vit import VisionTower, accelerate, mrope, mrope_, collectives;"
        "assert not {'vllm', 'torch_npu'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
