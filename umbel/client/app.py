"""The Flower ClientApp. A SuperNode names its site with `--node-config 'site="path/to/site.toml"'`."""

from functools import cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from umbel.client.host import Host, Request
from umbel.client.settings import pooled_host
from umbel.client.site import Site
from umbel.common.catalog import import_from
from umbel.common.config import Config
from umbel.common.errors import UsageError
from umbel.common.messages import unwrap, wrap
from umbel.common.settings import parse, read_toml

app = ClientApp()


@app.query()
@app.train()
@app.evaluate()
def answer(message: Message, context: Context) -> Message:
    instruction, body = unwrap(message, 2)
    if "site" in context.node_config:
        reply = open_site(Path(str(context.node_config["site"]))).answer(instruction, body)
    elif "partition-id" in context.node_config:  # as in Flower's own simulation runtime
        name, host = f"site-{context.node_config['partition-id']}", _open_pooled(Path(str(context.run_config["out"])))
        (reply,) = host.answer([Request(name, instruction, body)])
    else:
        raise UsageError("""Start this SuperNode with --node-config 'site="path/to/site.toml"'.""")
    return Message(wrap([reply]), reply_to=message)


@cache
def open_site(path: Path) -> Site:
    """Cached, so that a resident process keeps the model and the data loaded between messages."""
    return Site(path)


@cache
def _open_pooled(run: Path) -> Host:
    """Sites that share a machine with the server, and take their data's place from its run folder."""
    config = parse(Config, read_toml(run / "config.toml"))
    import_from(config.import_path)
    return Host(pooled_host(config, run / "checkpoint" / "sites"))
