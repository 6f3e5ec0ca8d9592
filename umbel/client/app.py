"""The Flower ClientApp. A SuperNode names its site with `--node-config 'site="path/to/site.toml"'`."""

from functools import cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from umbel.client.request import Request
from umbel.client.runtime import ClientRuntime
from umbel.client.settings import pooled_settings
from umbel.client.site import Site
from umbel.common.config.catalog import import_from
from umbel.common.config.schema import Config
from umbel.common.config.settings import parse, read_toml
from umbel.common.errors import UsageError
from umbel.common.storage.migrations.experiments import upgrade_config
from umbel.transport.flower.messages import unwrap, wrap

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def answer(message: Message, context: Context) -> Message:
    instruction, body = unwrap(message, 2)
    if "site" in context.node_config:
        reply = open_site(Path(str(context.node_config["site"]))).answer(instruction, body)
    elif "partition-id" in context.node_config:  # as in Flower's own simulation runtime
        name = f"site-{context.node_config['partition-id']}"
        runtime = _open_pooled(Path(str(context.run_config["out"])))
        (reply,) = runtime.answer([Request(name, instruction, body)])
    else:
        raise UsageError("""Start this SuperNode with --node-config 'site="path/to/site.toml"'.""", code="missing-key")
    return Message(wrap([reply]), reply_to=message)


@cache
def open_site(path: Path) -> Site:
    """Return the site of this site.toml. It is cached, so that the model and data stay loaded between messages."""
    return Site(path)


@cache
def _open_pooled(run: Path) -> ClientRuntime:
    """Return the runtime for sites in Flower's own simulation, which read the experiment from the folder `run`."""
    config = parse(Config, upgrade_config(read_toml(run / "config.toml"), begun=True))
    import_from(config.import_path)
    return ClientRuntime(pooled_settings(config, run / "checkpoint" / "sites"))
