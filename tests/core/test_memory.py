import psutil
import pytest

from earsweep.core import memory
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


@pytest.mark.parametrize(
    ("membership", "limit"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("5:cpu:/other\n4:memory:/slurm/job/step\n0::/", "memory/slurm/job/memory.limit_in_bytes"),
        ("4:memory:/docker/abc", "memory/memory.limit_in_bytes"),
    ],
)
def test_free_memory_is_within_the_limit_of_either_cgroup_version(membership, limit, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / limit).parent.mkdir(parents=True)
    (tmp_path / limit).write_text(f"{psutil.Process().memory_info().rss + 10**7}\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert 0 < memory.free_host_memory() < 2 * 10**7
