import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.transport import wire
from protocol.transport.packing import pack, unpack


@given(
    st.sampled_from(["bool", "uint8", "int16", "float32"]),
    st.sampled_from([(), (0,), (3,), (63,), (9, 9), (2047,), (50, 50)]),
    st.integers(1, 5),
)
def test_an_array_comes_through_packing_and_the_wire_unchanged(dtype, shape, rows):
    array = np.random.default_rng(rows).integers(0, 3, (rows, *shape)).astype(dtype)
    message = wire.decode(wire.encode(wire.Header(wire.VERSION), {}, {"a": pack(array)}))
    np.testing.assert_array_equal(unpack(message.arrays["a"]), array, strict=True)


@pytest.mark.parametrize(("shape", "dtype", "most"), [((10, 10, 4), bool, 50), ((84, 84), np.uint8, 100)])
def test_plain_frames_shrink(shape, dtype, most):
    assert len(pack(np.zeros((10, *shape), dtype)).data) <= 10 * most
