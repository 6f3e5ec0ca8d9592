"""FedAvg (McMahan et al. 2017): sites take local steps, and the server steps along the mean of their updates."""

from typing import ClassVar

import umbel


class FedAvg(umbel.Algorithm):
    """Every method's default."""

    name: ClassVar[str] = "fedavg"
