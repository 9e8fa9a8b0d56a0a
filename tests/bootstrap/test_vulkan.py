"""When start.py builds for Vulkan, and what it says when it cannot."""

import pytest

from bootstrap import backends, vulkan_sdk
from bootstrap.shell import SetupError
from tests import mock_vulkan
from tests.bootstrap.test_installing import put_tools
from tests.mock_vulkan import CRASHING, IRIS, LAVAPIPE, OLD_CARD, RADEON

pytestmark = mock_vulkan.needed


@pytest.fixture(scope="module")
def loader_folder(tmp_path_factory):
    mock_vulkan.loader(folder := tmp_path_factory.mktemp("loader"))
    return folder


@pytest.fixture
def machine(loader_folder, tmp_path, monkeypatch):
    """Gives this machine some devices and tools, and a whole SDK, whose folder it returns."""

    def equip(*devices, tools=()):
        variables = {
            **mock_vulkan.loader(loader_folder, *devices),
            "PATH": put_tools(tmp_path / "tools", tools),
            "CUDA_HOME": tmp_path,
            "VULKAN_SDK": mock_vulkan.sdk(tmp_path / "sdk"),
            "GGML_VK_VISIBLE_DEVICES": "",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(vulkan_sdk, "_SYSTEM_PREFIXES", ())
        return tmp_path / "sdk"

    return equip


@pytest.mark.parametrize(
    ("devices", "tools", "expected", "words"),
    [
        ([LAVAPIPE, IRIS, RADEON], [], "vulkan", "Radeon RX 7800 and Vulkan's SDK were found"),
        ([RADEON], ["nvidia-smi", "nvcc"], "cuda", "NVIDIA"),
        ([RADEON], ["nvidia-smi"], "vulkan", "Radeon"),
        ([IRIS], [], "cpu", "integrated one (Iris Xe). `python3 start.py rebuild vulkan`"),
        ([LAVAPIPE, OLD_CARD], [], "cpu", "no GPU"),
        ([CRASHING], [], "cpu", "no GPU"),
    ],
)
def test_vulkan_is_detected_for_a_discrete_card_that_cuda_does_not_serve(
    machine, devices, tools, expected, words
):
    machine(*devices, tools=tools)
    backend = backends.detect()
    assert backend.key == expected
    assert words in backend.reason


def test_a_software_rasterizer_must_be_asked_for_twice(machine, monkeypatch):
    machine(LAVAPIPE)
    with pytest.raises(SetupError, match="only the software rasterizer llvmpipe"):
        backends.choose("vulkan")
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    assert (backends.choose("vulkan").key, backends.detect().key) == ("vulkan", "cpu")


def test_an_integrated_gpu_can_be_chosen_with_an_sdk_that_is_only_on_the_path(machine, monkeypatch):
    sdk = machine(IRIS)
    monkeypatch.delenv("VULKAN_SDK")
    monkeypatch.setenv("PATH", str(sdk / "bin"))
    backend = backends.choose("vulkan")
    assert (backend.cmake, backend.vulkan_sdk) == ("-DGGML_VULKAN=ON", str(sdk))


def test_all_that_the_sdk_lacks_is_named_with_the_command_that_installs_it(machine):
    sdk = machine(RADEON, tools=["pacman"])
    (sdk / "bin" / "glslc").unlink()
    (sdk / "include" / "spirv" / "unified1" / "spirv.hpp").unlink()
    with pytest.raises(SetupError, match=r"glslc and the SPIR-V headers\. Run `sudo pacman .* shaderc"):
        backends.choose("vulkan")
    detected = backends.detect()
    assert detected.key == "cpu"
    assert "(Radeon RX 7800), but Vulkan needs the shader compiler" in detected.reason


def test_headers_too_old_for_llama_cpp_are_refused_before_the_long_compile(machine):
    (machine(RADEON) / "include" / "vulkan" / "vulkan_core.h").write_text("#define VK_HEADER_VERSION 239")
    with pytest.raises(SetupError, match=r"1\.3\.272 or newer .* vulkan\.lunarg\.com"):
        backends.choose("vulkan")
