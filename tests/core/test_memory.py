import pytest

from earsweep.core.memory import parse_bytes

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("text", "count"),
    [("400MB", 4e8), ("1.5 gb", 1.5e9), ("2GiB", 2**31), ("4G", 4e9), ("10B", 10), (77, 77)],
)
def test_sizes_are_read_as_people_write_them(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", ["4", "", "lots", "-1GB", "0MB", "1,5GB", 0])
def test_a_size_without_a_unit_or_a_sense_is_refused(text):
    with pytest.raises(ValueError, match="400MB"):
        parse_bytes(text)
