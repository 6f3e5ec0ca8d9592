"""The work in pfl-research, as one process or under torchrun."""

import os

import torch
from models import MODELS
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn
from work import WORK, end_round, share


class Model(nn.Sequential):
    def loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(pixels), labels)

    def metrics(self, pixels: Tensor, labels: Tensor, **_: object) -> dict[str, object]:
        return {}  # pfl always evaluates in its first round; this makes that free


class Timer(TrainingProcessCallback):
    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        if os.environ.get("RANK", "0") == "0":
            end_round()
        return False, Metrics()


def dataset(user: int) -> Dataset:
    return Dataset([torch.from_numpy(each).to(WORK["device"]) for each in share(user)])


network = Model(MODELS[WORK["model"]]()).to(WORK["device"])
users = FederatedDataset(dataset, get_user_sampler("minimize_reuse", range(WORK["clients"])))
FederatedAveraging().run(
    NNAlgorithmParams(WORK["rounds"], evaluation_frequency=10**6, train_cohort_size=WORK["cohort"], val_cohort_size=0),
    SimulatedBackend(users, users),
    PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0)),
    NNTrainHyperParams(local_num_epochs=1, local_learning_rate=0.05, local_batch_size=WORK["batch"]),
    NNEvalHyperParams(local_batch_size=None),
    [Timer()],
    send_metrics_to_platform=False,
)
