"""The device, its precision, and the random streams."""

import sys
import time
from dataclasses import dataclass
from typing import Any, Self

import torch

from cilx.cache.keys import compute_digest
from cilx.config.run_config import HardwareConfig, ModelConfig
from cilx.errors import UserError, make_unknown_name_error

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": None}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    capture: bool
    compile: bool
    checkpoint_seconds: float
    deadline: float | None
    device_count: int

    @classmethod
    def select(cls, hardware: HardwareConfig) -> Self:
        """Resolve `hardware` on this machine."""
        device, precision = _select_device(hardware.device), hardware.precision
        if precision == "auto":
            precision = _get_fastest_precision(device)
        if precision not in _AUTOCAST:
            raise make_unknown_name_error("precision", precision, ["auto", *_AUTOCAST])
        if precision == "fp16" and device.type != "cuda":
            raise UserError(f"fp16 requires a CUDA device. On {device.type}, use --precision auto, bf16 or fp32.")
        if hardware.devices > 1:
            _check_device_count(hardware, device)
        capture = hardware.capture and device.type == "cuda" and hardware.devices == 1
        return cls(
            device,
            precision,
            capture,
            hardware.compile,
            hardware.checkpoint_seconds,
            hardware.deadline,
            hardware.devices,
        )

    @property
    def is_past_deadline(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    @property
    def autocast(self) -> torch.dtype | None:
        return _AUTOCAST[self.precision]

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        threads = torch.get_num_threads()
        return f"cpu ({threads} thread{'s' * (threads > 1)})" if self.device.type == "cpu" else str(self.device)

    @property
    def numerics(self) -> dict[str, Any]:
        """The choices that change how numbers are rounded."""
        return {
            "device": self.device.type,
            "precision": self.precision,
            "compile": self.compile,
            "devices": self.device_count,
        }

    def activate(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # Timing-based kernel choice would make a resumed run differ from an unbroken one.
            torch.backends.cudnn.benchmark = False
            torch.backends.cudnn.deterministic = True


def pin_hardware[Config: ModelConfig](config: Config) -> Config:
    """`config` with this machine's device and precision in place of "auto"."""
    runtime = Runtime.select(config.hardware)
    hardware = config.hardware.model_copy(update={"device": str(runtime.device), "precision": runtime.precision})
    return config.model_copy(update={"hardware": hardware})


def _select_device(name: str) -> torch.device:
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    requested_device = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if requested_device not in present:
        raise UserError(f"Device '{name}' is not available. This machine has: {', '.join(present)}.")
    return torch.device(requested_device)


def _check_device_count(hardware: HardwareConfig, device: torch.device) -> None:
    if hardware.compile:
        raise UserError("--compile does not work with --devices. Remove one of the two.")
    if device.type == "mps" or sys.platform == "win32":
        raise UserError("--devices requires CUDA devices or the CPU, on Linux or macOS.")
    if device.type == "cuda" and hardware.devices > (count := torch.cuda.device_count()):
        raise UserError(f"--devices {hardware.devices} exceeds this machine's {count} CUDA devices.")


def _get_fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    # Without native instructions, bf16 is emulated and slower than fp32.
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def seed_generators(*purpose: int | str) -> None:
    """Restart torch's generators from `purpose` alone, so that no draw depends on what ran before."""
    torch.manual_seed(int(compute_digest(purpose)[:15], 16))
