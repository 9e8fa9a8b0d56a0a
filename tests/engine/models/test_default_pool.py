"""The size of a pool that the user has not chosen."""

import pytest

from engine.memory import group_limits
from engine.models.default_pool import default_tokens
from engine.protocol.commands import InspectModel, LoadModel
from engine.protocol.values import ModelOptions
from tests import tiny_models
from tests.support import Engine

GB = 10**9


@pytest.mark.parametrize(
    ("trained", "token_bytes", "free", "expected"),
    [
        (8192, 23_040, 22 * GB, 32_768),  # SmolLM2-135M gets four contexts.
        (131_072, 131_072, 17 * GB, 28_672),  # A quarter holds 32,425 tokens of Llama 3.1 8B.
        (131_072, 131_072, 2 * GB, 16_384),
        (131_072, 131_072, -GB, 16_384),
        (1024, 36_864, 22 * GB, 16_384),
        (0, 36_864, 22 * GB, 16_384),
        (131_072, 1000, 22 * GB, 524_288),
        (2**31, 1, 22 * GB, 2**24),
    ],
)
def test_the_default_follows_the_context_within_a_quarter_of_the_free_memory(
    trained, token_bytes, free, expected
):
    assert default_tokens(trained, lambda tokens: tokens * token_bytes, free) == expected


def test_the_limits_of_a_container_are_read_from_its_groups(tmp_path):
    assert list(group_limits(tmp_path)) == []
    for name, text in {
        "proc/self/cgroup": "5:cpu:/a\n4:memory:/old\n0::/outer/inner\n",
        "sys/fs/cgroup/memory/old/memory.limit_in_bytes": "3000\n",
        "sys/fs/cgroup/outer/inner/memory.max": "max\n",
        "sys/fs/cgroup/outer/memory.max": "2000\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(group_limits(tmp_path)) == [3000, 2000]


@pytest.fixture(scope="module")
def idle():
    with Engine() as engine:
        yield engine


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("return len(inferlet.Page.allocate(30_000 // 16))", 1875),
        pytest.param(
            "c = inferlet.Context(); c.extend([7] * 30_000); return len((await c.generate(1, 0)).ids)",
            1,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["pages", "prompt"],
)
def test_30000_tokens_fit_with_default_options(idle, tiny, tmp_path, program, expected):
    def one_layer(tensors):
        for name in [name for name in tensors if name.startswith(("blk.1", "blk.2", "blk.3"))]:
            del tensors[name]

    settings = {"context_length": 32_768, "block_count": 1}
    tiny_models.rewrite(tiny, path := tmp_path / "long.gguf", settings=settings, change_tensors=one_layer)
    facts = idle.ask(InspectModel(str(path)))
    info = idle.ask(LoadModel(str(path), ModelOptions(gpu_layers=0), replace=True))
    assert (info.pages * 16, facts.pool_tokens, info.options.kv_tokens) == (131_072, 131_072, None)
    assert idle.do(program).value == expected
    assert idle.ask(LoadModel(str(path), ModelOptions(4096), replace=True)).pages * 16 == 4096
