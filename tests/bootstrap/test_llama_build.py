"""bootstrap/llama.cmake, on a small project that is laid out like llama-cpp-python's source."""

import platform
import shutil
import struct
import subprocess
import sys

import pytest

from bootstrap import backends, llama
from tests.model_stores import put

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("cmake"),
    reason="needs CMake on x86 Linux",
)

# Few machines have AMX. So the assembler replaces the instruction with code that prints its operand and exits.
TILES = r"""
#include <cstdint>
#include <immintrin.h>
asm(".macro ldtilecfg operand:vararg; lea \\operand, %rsi; mov $1, %edi; mov $64, %edx; mov $1, %eax; syscall;"
    "mov $0, %edi; mov $60, %eax; syscall; .endm");
int main() {
    struct { uint8_t palette, unused[15]; uint16_t widths[16]; uint8_t rows[16]; } config = {};
    config.palette = 1;
    for (int tile = 0; tile < 8; tile++) config.widths[tile] = 64, config.rows[tile] = 16;
    _tile_loadconfig(&config);
}
"""
FILES = {
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.21)
        project(llama_cpp CXX)
        set(GGML_METAL ON CACHE BOOL "" FORCE)  # as it does on a Mac
        add_subdirectory(llama.cpp)""",
    "llama.cpp/CMakeLists.txt": """cmake_minimum_required(VERSION 3.14...3.28)
        project("llama.cpp" CXX)
        add_subdirectory(ggml/src)
        add_subdirectory(src)""",
    "llama.cpp/ggml/src/CMakeLists.txt": """option(GGML_METAL "" OFF)
        message(STATUS "Metal is ${GGML_METAL}")
        add_executable(tiles ggml-cpu/amx/mmq.cpp)
        target_compile_options(tiles PRIVATE -O3 -mamx-tile $<$<CXX_COMPILER_ID:Clang>:-fno-integrated-as>)""",
    "llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp": TILES,
    "llama.cpp/src/CMakeLists.txt": "add_library(llama unicode-data.cpp)",
    "llama.cpp/src/unicode-data.cpp": "",
}


def configure(folder, *options):
    for name, text in FILES.items():
        put(folder / name, text)
    command = ["cmake", "-B", "build", f"-D{llama.CMAKE_INCLUDE}", *options]
    return subprocess.check_output(command, cwd=folder, text=True)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_amx_gets_its_whole_tile_configuration(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    configure(tmp_path, f"-DCMAKE_CXX_COMPILER={compiler}")
    subprocess.run(["cmake", "--build", tmp_path / "build", "--target", "tiles"], check=True)
    printed = subprocess.check_output(tmp_path / "build" / "llama.cpp" / "ggml" / "src" / "tiles")
    assert printed == struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8)


def test_a_build_for_the_cpu_is_without_metal_even_where_the_package_forces_it(tmp_path):
    assert "Metal is ON" in configure(tmp_path / "default")
    assert "Metal is OFF" in configure(tmp_path / "cpu", backends.choose("cpu").cmake)
