"""The work in FedJAX, which compiles each client's steps with XLA. It has the MLP and the CNN."""

import fedjax
import haiku as hk
import jax
import numpy as np
from work import WORK, end_round, share


def forward(batch: dict[str, jax.Array]) -> jax.Array:
    if WORK["model"] == "mlp":
        return hk.nets.MLP([200, 200, 10])(hk.Flatten()(batch["x"]))
    values = batch["x"].transpose(0, 2, 3, 1)
    for channels in (16, 32):
        values = jax.nn.relu(hk.max_pool(hk.Conv2D(channels, 3)(values), (1, 2, 2, 1), (1, 2, 2, 1), "VALID"))
    return hk.nets.MLP([128, 10])(hk.Flatten()(values))


clients = [fedjax.ClientDataset(dict(zip("xy", share(number), strict=True))) for number in range(WORK["clients"])]
model = fedjax.create_model_from_haiku(
    hk.transform(forward),
    clients[0].all_examples(),
    lambda batch, scores: fedjax.metrics.unreduced_cross_entropy_loss(batch["y"], scores),
)
algorithm = fedjax.algorithms.fed_avg.federated_averaging(
    fedjax.model_grad(model),
    fedjax.optimizers.sgd(0.05),
    fedjax.optimizers.sgd(1.0),
    fedjax.ShuffleRepeatBatchHParams(batch_size=WORK["batch"], num_epochs=1),
)
key = jax.random.PRNGKey(0)
state = algorithm.init(model.init(key))
for number in range(WORK["rounds"]):
    cohort = np.random.default_rng(number).choice(len(clients), WORK["cohort"], replace=False)
    state, _ = algorithm.apply(state, [(b"%d" % each, clients[each], key) for each in cohort])
    jax.block_until_ready(state.params)
    end_round()
