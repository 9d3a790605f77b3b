"""The machines that a cost is predicted for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any

import torch

from autopar import limits
from autopar.errors import SpecError
from autopar.ir.files import check_fields, read_json, write_json
from autopar.ir.units import parse_amount, parse_bytes

VERSION = 2

_RATES = {
    **dict.fromkeys(("half_flops", "single_flops", "double_flops", "function_rate"), "operations a second"),
    **dict.fromkeys(("memory_bandwidth", "host_bandwidth", "network_bandwidth"), "bytes a second"),
}
_DELAYS = ("op_seconds", "kernel_seconds", "call_seconds", "host_latency", "network_latency")
_LEAST_RATE = 1e4
"""A bare 400 is someone's 400 GB/s."""

# NVIDIA's figures for the SXM parts, times assumed efficiencies; docs/costs.md lists both. None was measured.
_A100 = {
    "half_flops": 230e12,
    "single_flops": 17e12,
    "double_flops": 17e12,
    "memory_bandwidth": 1.7e12,
    "function_rate": 1.5e12,
    "host_bandwidth": 240e9,
    "network_bandwidth": 22.5e9,
}
_PRESETS: dict[str, dict[str, Any]] = {
    "H100": {},
    "A100": _A100,
    "A100-40GB": _A100 | {"memory": 40 * 10**9, "memory_bandwidth": 1.3e12},
}


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Equal devices in equal hosts; by default, hosts of 8 H100s. Rates are what a step reaches, not the peaks.

    An amount is a number, in bytes, operations and seconds, or text such as "80 GiB", "400 GB/s" or "5 us".

    Attributes:
        name: For reports.
        devices_per_host: Ranks fill the hosts in order.
        memory: Of one device.
        half_flops: Of matrix products in 16 bits.
        single_flops: The same in float32.
        double_flops: The same in float64.
        memory_bandwidth: At which an op reads and writes its tensors.
        function_rate: Evaluations of a function such as `exp` in a second.
        attention_efficiency: The share of the products' rate that fused attention reaches.
        convolution_efficiency: The same for convolutions.
        op_seconds: What the host takes for an op, however small it is.
        call_seconds: What the host takes for a step, however small it is.
        host_latency: Of a collective between two devices of one host.
        host_bandwidth: At which one device sends to others of its host.
        network_latency: Of a collective between two hosts.
        network_bandwidth: At which one device sends to other hosts, while the rest of its host does too.
        overlap: The share of a collective's time in which the device can compute: 0 if it copies the data itself.
        shared_memory: Whether the ranks of a host reach each other's memory, and so need not pack their buckets.
        asynchronous: Whether a device works while its host launches more, as a GPU does. False for CPUs.
        kernel_seconds: What such a device takes for a kernel, however small it is.
    """

    name: str = "H100"
    devices_per_host: int = 8
    memory: int = 80 * 10**9
    half_flops: float = 700e12
    single_flops: float = 50e12
    double_flops: float = 50e12
    memory_bandwidth: float = 2.8e12
    function_rate: float = 3e12
    attention_efficiency: float = 0.6
    convolution_efficiency: float = 0.6
    op_seconds: float = 5e-6
    call_seconds: float = 2e-4
    host_latency: float = 5e-6
    host_bandwidth: float = 370e9
    network_latency: float = 15e-6
    network_bandwidth: float = 45e9
    overlap: float = 1.0
    shared_memory: bool = False
    asynchronous: bool = True
    kernel_seconds: float = 1.5e-6

    def __post_init__(self) -> None:
        for each in fields(self):
            object.__setattr__(self, each.name, _checked(each.name, getattr(self, each.name), each.name))

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> Cluster:
        """Hosts of 8 "H100", "A100" or "A100-40GB", with some fields changed."""
        check_fields(changes, _FIELDS, "the cluster")
        return cls(**(_preset(name, "the preset") | changes))

    def flops(self, dtype: torch.dtype) -> float:
        """The rate of matrix products in this dtype."""
        width = dtype.to_real().itemsize
        return self.half_flops if width < 4 else self.single_flops if width == 4 else self.double_flops

    def to_dict(self) -> dict[str, Any]:
        """Plain values, for JSON."""
        return {"version": VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], where: str = "the cluster") -> Cluster:
        """The inverse of `to_dict`. A field that is left out is that of `data["preset"]`. Errors begin with `where`."""
        version = data.get("version", 1) if isinstance(data, Mapping) else VERSION
        if isinstance(version, bool) or version not in (1, "1", VERSION, str(VERSION)):
            is_newer = isinstance(version, int) and version > VERSION
            raise SpecError(f"{where}: version is {version!r}", fix="a newer autopar" if is_newer else VERSION)
        check_fields(data, ["version", "preset", *_FIELDS], where)
        given = {name: _checked(name, data[name], f"{where}: {name}") for name in _FIELDS if name in data}
        if int(version) == 1 and (given.get("name") == "CPU" or given.get("shared_memory")):  # As `calibrate` wrote it.
            given.setdefault("asynchronous", False)
        return replace(cls(**_preset(data.get("preset", "H100"), f"{where}: preset")), **given)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Cluster:
        """Read a JSON file, as `save` or a person wrote it."""
        return cls.from_dict(read_json(path, "cluster"), str(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a JSON file."""
        write_json(path, self.to_dict())


_FIELDS = [each.name for each in fields(Cluster)]


def _preset(name: object, label: str) -> dict[str, Any]:
    for known, changes in _PRESETS.items():
        if isinstance(name, str) and name.strip().upper() == known:
            return {"name": known, **changes}
    raise SpecError(f"{label} is {name!r}", fix=", ".join(f'"{known}"' for known in _PRESETS))


def _checked(name: str, value: Any, label: str) -> Any:
    """The field's value as a plain number, or its name as text."""

    def require(holds: bool, fix: str) -> None:
        if not holds:
            raise SpecError(f"{label} is {value!r}", fix=fix)

    if name == "name":
        require(isinstance(value, str), 'text, such as "H100"')
        return " ".join(value.split())
    if name in ("shared_memory", "asynchronous"):
        require(isinstance(value, bool), "true or false")
        return value
    if name == "devices_per_host":
        count: Any = int(value) if isinstance(value, str) and value.strip().isdecimal() and len(value) < 9 else value
        is_number = isinstance(count, Real) and not isinstance(count, bool)
        require(is_number and count >= 1 and count % 1 == 0, "a whole number from 1 up")
        limits.DEVICES_PER_HOST.check(int(count), f"{label} is")
        return int(count)
    if name == "memory":
        amount = parse_bytes(value, label)
        require(isinstance(value, str) or amount >= 1024, 'a unit, as in "80 GB"; a bare number counts bytes')
        return amount
    if name in _RATES:
        rate = parse_amount(value, label, _RATES[name])
        example = "400 GB/s" if "bandwidth" in name else "600 TFLOP/s" if "flops" in name else "3 G/s"
        require(rate >= _LEAST_RATE, f'a rate with its unit, such as "{example}"; a bare number is {_RATES[name]}')
        return rate
    if name in _DELAYS:
        delay = parse_amount(value, label, "seconds")
        require(0 <= delay <= 1, 'from 0 to 1 second, such as "5 us"; a bare number counts seconds')
        return delay
    share = parse_amount(value, label, "share")
    require(0 <= share <= 1 and (share > 0 or name == "overlap"), f"a share from 0 to 1{'' if share else ', above 0'}")
    return share
