import json
from pathlib import Path

import pytest
import torch

import autopar as ap
from autopar.ir.units import duration, parse_amount, parse_bytes

SAMPLE = Path(__file__).with_name("cluster_v1.json")
EXPECTED = ap.Cluster.preset(
    "a100",
    name="Zürich lab",
    devices_per_host=4,
    memory=80 * 2**30,
    half_flops=200e12,
    host_bandwidth=240e9,
    network_bandwidth=12.5e9,
    network_latency=2e-5,
    op_seconds=4e-6,
    overlap=0.8,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_version_1_file_loads_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "cluster.json").write_text(SAMPLE.read_text("utf-8"), encoding, newline=newline)
    assert ap.Cluster.load(path) == EXPECTED


def test_saving_replaces_the_file_and_keeps_every_value(tmp_path):
    path = tmp_path / "new" / "cluster.json"
    ap.Cluster().save(path)
    EXPECTED.save(path)
    assert ap.Cluster.load(path) == EXPECTED
    assert [*path.parent.iterdir()] == [path]
    assert json.loads(path.read_bytes())["version"] == 2


def test_a_calibrated_cpu_of_version_1_keeps_every_value_and_is_no_gpu():
    path = SAMPLE.with_name("cluster_v1_cpu.json")
    assert ap.Cluster.load(path).to_dict() == json.loads(path.read_bytes()) | {
        "version": 2,
        "asynchronous": False,
        "kernel_seconds": ap.Cluster.kernel_seconds,
    }


def test_a_version_2_file_says_it_all():
    path = SAMPLE.with_name("cluster_v2.json")
    assert ap.Cluster.load(path).to_dict() == json.loads(path.read_bytes())


def test_the_rate_follows_the_dtype():
    cluster = ap.Cluster(half_flops=3e9, single_flops="2 GFLOPS", double_flops="1G")
    assert [*map(cluster.flops, (torch.bfloat16, torch.float32, torch.complex128))] == [3e9, 2e9, 1e9]


@pytest.mark.parametrize(
    ("text", "unit", "amount"),
    [
        ("80GB", "bytes", 80e9),
        (" 80\N{NO-BREAK SPACE}gib ", "bytes", 80 * 2**30),
        ("400 GB/s", "bytes a second", 400e9),
        ("400GBps", "bytes a second", 400e9),
        ("400 Gbps", "bytes a second", 50e9),
        ("400 gbit/s", "bytes a second", 50e9),
        ("5 \N{MICRO SIGN}s", "seconds", 5e-6),
        ("1.5ms", "seconds", 1.5e-3),
        ("6e14", "operations a second", 6e14),
        ("80%", "share", 0.8),
    ],
)
def test_amounts(text, unit, amount):
    assert parse_amount(text, "field", unit) == amount


def test_amounts_as_text():
    assert parse_bytes("1.5 KiB", "limit") == 1536
    assert [*map(duration, (0, 5e-6, 0.99999e-3, 0.25, 1234.0))] == ["0 s", "5 us", "1 ms", "250 ms", "1234 s"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("version", 3),
        ("version", True),
        ("preset", "V100"),
        ("name", 5),
        ("devices_per_host", 0),
        ("devices_per_host", 2.5),
        ("memory", 80),
        ("memory", "80 GB/s"),
        ("memory", "1,5 TB"),
        ("memory", 10**400),
        ("half_flops", None),
        ("half_flops", "__import__('os')"),
        ("host_bandwidth", 400),
        ("host_bandwidth", "400 gb/s"),
        ("host_bandwidth", float("nan")),
        ("host_latency", 5),
        ("op_seconds", "-1 us"),
        ("attention_efficiency", 0),
        ("overlap", 80),
    ],
)
def test_a_bad_value_names_its_field(field, value):
    with pytest.raises(ap.SpecError, match=f"plan.json: {field} is .*\n  try"):
        ap.Cluster.from_dict({field: value}, "plan.json")
    if field not in ("version", "preset"):
        with pytest.raises(ap.SpecError, match=f"^{field} is"):
            ap.Cluster(**{field: value})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"host_bandwith": 1e9}', 'unknown field "host_bandwith"\n  try   "host_bandwidth"$'),
        (b'{"memory": "1GB", "memory": "2GB"}', '"memory" twice'),
        (b'{\n"memory": 80GB\n}', 'cluster.json:2\n  line  "memory": 80GB'),
        (b"[]", "holds list"),
        (b"", "is empty"),
        (b'{"name": "Z\xfcrich"}', "save it as UTF-8"),
        (None, "cannot be read"),
    ],
)
def test_a_bad_file_says_what_is_wrong(tmp_path, content, message):
    if content is not None:
        (tmp_path / "cluster.json").write_bytes(content)
    with pytest.raises(ap.SpecError, match=message):
        ap.Cluster.load(tmp_path / "cluster.json")
