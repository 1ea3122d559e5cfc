"""What a run was made with: versions, commit and hardware."""

import os
import platform
import subprocess
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_PACKAGES = (
    "equidyn",
    "torch",
    "lightning",
    "e3nn",
    "torch-geometric",
    "hydra-core",
    "numpy",
    "phiflow",
    "escnn",
    "wandb",
    "tensorboard",
)


def circumstances(device: torch.device) -> dict[str, Any]:
    """When, with what and where something is about to be computed."""
    return {
        "started": datetime.now().astimezone().isoformat(timespec="seconds"),
        "versions": versions(),
        "commit": commit(),
        "hardware": hardware(device),
    }


def versions() -> dict[str, str | None]:
    """By package; None where it is not installed."""
    found: dict[str, str | None] = {"python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = None
    return found | {"torch": str(torch.__version__)}  # the package's metadata may lack the CUDA build


def commit() -> str | None:
    """The commit of the checkout that equidyn runs from, marked if it has changes; None outside one."""
    root = Path(__file__).resolve().parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def hardware(device: torch.device) -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "cpus": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": _device_name(device),
    }


def _device_name(device: torch.device) -> str:
    """The model, such as "NVIDIA H100", where the back end tells it."""
    module = torch.get_device_module(device)
    return module.get_device_name(device) if hasattr(module, "get_device_name") else device.type
