import pytest

from slmgate.backends.embedded import backend

V1 = "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        ("0::/", {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, None),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "300000 100000", "sys/fs/cgroup/a/b/cpu.max": "800000 100000"}, 3),
        ("3:memory:/c\n2:cpu,cpuacct:/docker/c", {V1 + "quota_us": "400000", V1 + "period_us": "100000"}, 4),
        ("2:cpu,cpuacct:/", {V1 + "quota_us": "-1", V1 + "period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_a_containers_cpu_quota_is_read(tmp_path, groups, files, quota):
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert backend.cpu_quota(tmp_path) == quota


def test_threads_stay_within_the_quota(monkeypatch):
    monkeypatch.setattr(backend, "cpu_quota", lambda: 1)
    assert backend.default_threads() == 1
