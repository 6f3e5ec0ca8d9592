"""A Flower program that trains by Flower's own `Strategy.start`, in Flower's own simulation runtime.

Its arguments are an experiment's file and a folder, in which it leaves started.safetensors and started.json.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy
from flwr.simulation import run_simulation

from umbel.client import app as umbels
from umbel.common.storage.files import write_atomic
from umbel.experiment import load_experiment
from umbel.server.evaluator import new_run
from umbel.server.loop import Coordinator
from umbel.tasks.models import dump_model
from umbel.transport.flower.grid import FlowerTransport
from umbel.transport.ray_cluster import ray_session


def main(file, out):
    experiment = load_experiment(file)
    run, evaluator = new_run(experiment, out)
    server, client = ServerApp(), ClientApp()

    @server.main()
    def train(grid, context):
        strategy = Coordinator(run, evaluator, FlowerTransport(grid)).strategy
        result = Strategy.start(strategy, grid, strategy.pack(evaluator.first_weights()), experiment.config.rounds)
        write_atomic(Path(out, "started.safetensors"), dump_model(evaluator.context, strategy.unpack(result.arrays)))
        trained, scored = result.train_metrics_clientapp, result.evaluate_metrics_clientapp
        Path(out, "started.json").write_text(json.dumps([{**trained[each], **scored[each]} for each in trained]))

    @client.query()
    @client.train()
    @client.evaluate()
    def answer(message, context):
        return umbels.app(message, replace(context, run_config={"out": out}))  # `run_simulation` takes no run config

    one_actor = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    with ray_session(None, num_cpus=1):  # Flower's own start of Ray would reach beyond this machine
        run_simulation(server, client, experiment.config.clients.count, backend_config=one_actor)


if __name__ == "__main__":
    main(*sys.argv[1:])
