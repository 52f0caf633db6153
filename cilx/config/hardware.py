"""The hardware settings of a run."""

from cilx.specs import ComponentSpec, Settings


class HardwareConfig(ComponentSpec):
    """As requested. `Runtime.select` resolves "auto" on the machine that trains."""

    device: str = "auto"
    devices: int = 1
    """Processes that split each batch: one per GPU from `device` on, or all on the CPU."""
    precision: str = "auto"
    capture: bool = True
    """On CUDA, replay each training step as a graph."""
    compile: bool = False
    checkpoint_seconds: float = 30
    deadline: float | None = None
    """The Unix time after which training stops at the next epoch or stage boundary."""

    def to_settings(self) -> Settings:
        return {"precision": self.precision, "compile": self.compile} | (
            {"devices": self.devices} if self.devices > 1 else {}
        )
