"""The work as a stock Flower app, with FedAvg."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from models import MODELS
from torch import nn
from work import WORK, end_round, share

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    model = MODELS[WORK["model"]]().to(WORK["device"])
    own = share(int(context.node_config["partition-id"]))
    pixels, labels = (torch.from_numpy(each).to(WORK["device"]) for each in own)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for batch in torch.randperm(len(labels)).split(WORK["batch"]):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pixels[batch]), labels[batch]).backward()
        optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(labels)})}
    return Message(RecordDict(content), reply_to=message)


class Timed(FedAvg):
    def aggregate_train(self, server_round: int, replies: list[Message]) -> object:
        replies = list(replies)
        result = super().aggregate_train(server_round, replies)
        if sum(reply.has_content() for reply in replies) == WORK["cohort"]:
            end_round()
        return result


@server.main()
def main(grid: Grid, context: Context) -> None:
    sample = {"fraction_train": 1e-9, "min_train_nodes": WORK["cohort"], "min_available_nodes": WORK["clients"]}
    first = ArrayRecord(MODELS[WORK["model"]]().state_dict())
    Timed(**sample, fraction_evaluate=0.0).start(grid, first, num_rounds=WORK["rounds"])
