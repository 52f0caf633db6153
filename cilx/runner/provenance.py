"""Where a run comes from: its command, commit, user, libraries and hardware."""

import getpass
import platform
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from cilx.errors import redact_credentials
from cilx.runner.plan import RunPlan
from cilx.tracking.store import MAX_TAG_LENGTH


def get_source_tags() -> dict[str, str]:
    """The tags behind MLflow's Source and Created by fields."""
    program = Path(sys.argv[0])
    command = ["cilx" if program.parts[-2:] == ("cilx", "__main__.py") else program.name, *sys.argv[1:]]
    tags = {
        "mlflow.source.type": "LOCAL",
        "mlflow.source.name": command[0],
        "cilx.command": redact_credentials(shlex.join(command))[:MAX_TAG_LENGTH],
    }
    # A container's user may have no name, and the working directory no repository.
    with suppress(OSError, KeyError):
        tags["mlflow.user"] = getpass.getuser()
    with suppress(OSError, subprocess.CalledProcessError):
        git = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True, check=True)
        tags["mlflow.source.git.commit"] = git.stdout.strip()
    return tags


def get_environment_tags(plan: RunPlan) -> dict[str, str]:
    versions = {name: version(name) for name in ("cilx", "torch", "torchvision", "timm", "numpy")}
    versions["python"] = platform.python_version()
    size = plan.config.data_info.image_size
    return {f"version.{name}": value for name, value in versions.items()} | {
        "device": plan.runtime.device_name,
        "threads": str(torch.get_num_threads()),
        "platform": platform.platform(),
        "image_size": f"train {size}, test {size}",
    }
