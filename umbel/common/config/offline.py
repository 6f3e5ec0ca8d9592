"""The environment variables that turn off the telemetry and update checks of Flower, Ray and Hugging Face."""

import os

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def stay_offline() -> None:
    """Turn off the libraries' telemetry and update checks, in this process and its children.

    Call this before importing Flower, which reads some of the variables on import.
    """
    os.environ.update(OFFLINE)
