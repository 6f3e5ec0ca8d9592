"""FedAvg (McMahan et al. 2017): sites take local steps, and the server steps along the mean of their updates."""

from typing import ClassVar

import umbel


class FedAvg(umbel.Algorithm):
    """Plain federated averaging, which is the default behaviour of every method of `umbel.Algorithm`."""

    name: ClassVar[str] = "fedavg"
