"""One step of training at each site under Flower's SecAgg+, with the same threshold as Umbel's."""

import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import Grid, ServerApp
from models import MODELS
from work import WORK, end_round, share


class Site(NumPyClient):
    def __init__(self, number: int) -> None:
        self.number = number

    def fit(self, parameters: NDArrays, config: dict[str, object]) -> tuple[NDArrays, int, dict[str, object]]:
        model = MODELS[WORK["model"]]()
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, parameters), strict=True)))
        pixels, labels = (torch.from_numpy(each[: WORK["batch"]]) for each in share(self.number))
        torch.nn.functional.cross_entropy(model(pixels), labels).backward()
        return [(each - 0.05 * each.grad).detach().numpy() for each in model.parameters()], len(labels), {}


class Timed(FedAvg):
    def aggregate_fit(self, server_round: int, results: list[object], failures: list[object]) -> object:
        result = super().aggregate_fit(server_round, results, failures)
        if len(results) == WORK["cohort"]:
            end_round()
        return result


def site(context: Context) -> Client:
    return Site(int(context.node_config["partition-id"])).to_client()


client = ClientApp(site, mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    first = ndarrays_to_parameters([each.detach().numpy() for each in MODELS[WORK["model"]]().parameters()])
    count = WORK["cohort"]
    strategy = Timed(min_fit_clients=count, min_available_clients=count, fraction_evaluate=0, initial_parameters=first)
    workflow = DefaultWorkflow(fit_workflow=SecAggPlusWorkflow(1.0, 2 * count // 3 + 1))
    workflow(grid, LegacyContext(context, ServerConfig(num_rounds=WORK["rounds"]), strategy))
