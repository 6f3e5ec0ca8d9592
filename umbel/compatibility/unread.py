"""The keys that an experiment may set, although nothing in its run reads them."""

from umbel.common.config.schema import AdaptConfig, Config


def unread_keys(config: Config) -> set[str]:
    """Return the dotted keys whose values can't change a run with these settings, such as `clients.alpha` under `iid`.

    A study doesn't tune such a key. The keys that an experiment is refused for, and plug-ins' own keys, are not listed.
    """
    clients = config.clients
    train = config.train
    server_optimizer = config.strategy.optimizer
    is_dealt = clients.count > 1
    is_read = {
        "clients.alpha": is_dealt and clients.partition in ("dirichlet", "quantity"),
        "clients.shards": is_dealt and clients.partition == "shards",
        "train.power": train.schedule == "polynomial",
        "train.milestones": train.schedule == "step",
        "train.gamma": train.schedule in ("step", "exponential"),
        "strategy.beta2": server_optimizer in ("adam", "yogi"),
        "strategy.eps": server_optimizer in ("adagrad", "adam", "yogi"),
        "warm_start.lr": config.warm_start.steps,
        "warm_start.batch_size": config.warm_start.steps,
        "faults.scale": config.faults.share,
        "faults.deviations": config.faults.share,
        "speed.slow_factor": config.speed.slow_share,
        "speed.dropout_delay": config.speed.drops,
    }
    of_adaptation = {f"adapt.{key}" for key in AdaptConfig.model_fields}  # which is a command of its own
    return {key for key, read in is_read.items() if not read} | of_adaptation
