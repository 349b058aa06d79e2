from types import SimpleNamespace

from . import FAULTS

current_platform = SimpleNamespace(
    get_device_name=lambda: FAULTS.get("gpu", "NVIDIA H100 80GB HBM3"), is_fp8_fnuz=lambda: False
)
