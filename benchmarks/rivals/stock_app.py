"""A stock Flower app, as its quickstart writes one: FedAvg and a PyTorch ClientApp, on the digits and their MLP."""

import json
import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

client, server = ClientApp(), ServerApp()


def build() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))


@client.train()
def train(message: Message, context: Context) -> Message:
    model = build()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    share = slice(int(context.node_config["partition-id"]), 1437, 2)
    pixels, labels = load_digits(return_X_y=True)
    data = TensorDataset(torch.tensor(pixels[share]).float() / 16, torch.tensor(labels[share]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        for inputs, targets in DataLoader(data, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    content = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(data)})}
    return Message(RecordDict(content), reply_to=message)


@server.main()
def main(grid: Grid, context: Context) -> None:
    ends: list[float] = []
    result = FedAvg(fraction_evaluate=0.0).start(
        grid,
        ArrayRecord(build().state_dict()),
        num_rounds=int(context.run_config["experiment"]),
        evaluate_fn=lambda number, arrays: ends.append(time.monotonic()),
    )
    if len(result.train_metrics_clientapp) == len(ends) - 1:  # every round had replies
        Path(str(context.run_config["out"])).write_text(json.dumps(ends))
