"""No array file or operation does more than raise ValueError, or takes more memory than it announced."""

import io
from contextlib import suppress

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from safetensors.torch import save

from engine.backend.arrays import files, operations
from engine.backend.arrays.requests import Options
from tests.fuzzing.test_parsers import EDITS, edited

np.save(_saved := io.BytesIO(), np.asfortranarray(np.ones((2, 3))))
FILES = _saved.getvalue(), save({"t": torch.ones(2, 3, dtype=torch.bfloat16)})
SMALL = st.integers(-3, 3)
ARRAYS = numpy_strategies.arrays(
    st.sampled_from([np.float32, np.int64, np.bool_]),
    numpy_strategies.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=2),
)
BOUND = st.none() | SMALL | st.just(2**63 - 1)
OPTIONS = st.builds(
    Options,
    st.none() | st.lists(SMALL, max_size=2),
    st.booleans(),
    st.integers(0, 2),
    st.lists(SMALL, max_size=3),
    st.lists(BOUND | st.sampled_from(["array", "..."]) | st.tuples(BOUND, BOUND, BOUND), max_size=3),
    st.sampled_from(["float32", "int64", "bool"]),
)


def check(planned, sources):
    result = operations.result_of(planned)
    assert result.dtype in (np.float32, np.int64, np.bool_)
    assert result.nbytes <= planned.size or any(np.shares_memory(result, each) for each in sources)


@given(st.sampled_from(FILES), EDITS)
def test_a_damaged_file_gives_an_array_or_a_reason(sound, edits):
    data = memoryview(edited(sound, edits))
    with suppress(ValueError):
        check(files.plan(data, None), [np.frombuffer(data, np.uint8)])


@settings(max_examples=2 * settings().max_examples)
@given(st.lists(ARRAYS, min_size=1, max_size=3), OPTIONS)
def test_any_operation_gives_an_array_of_its_announced_size_or_a_reason(operands, options):
    for op in operations._PLANNERS:
        with suppress(ValueError):
            check(operations.plan(op, operands, options), operands[:1])
