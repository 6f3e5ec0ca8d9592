"""The Flower ClientApp. A SuperNode names its site with `--node-config 'site="path/to/site.toml"'`."""

from functools import cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from umbel.client.host import Host, Request
from umbel.client.settings import SiteSettings, pooled_host, read_site_file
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
    if "site" in context.node_config:
        settings, host = open_site(Path(str(context.node_config["site"])))
        name = settings.name
    elif "partition-id" in context.node_config:  # as in Flower's own simulation runtime
        name, host = f"site-{context.node_config['partition-id']}", _open_pooled(Path(str(context.run_config["out"])))
    else:
        raise UsageError("""Start this SuperNode with --node-config 'site="path/to/site.toml"'.""")
    instruction, body = unwrap(message, 2)
    (reply,) = host.answer([Request(name, instruction, body)])
    return Message(wrap([reply]), reply_to=message)


@cache
def open_site(path: Path) -> tuple[SiteSettings, Host]:
    """Cached, so that a resident process keeps the model and the data loaded between messages."""
    settings = read_site_file(path)
    import_from(settings.import_path)
    return settings, Host(settings)


@cache
def _open_pooled(run: Path) -> Host:
    """Sites that share a machine with the server, and take their data's place from its run folder."""
    config = parse(Config, read_toml(run / "config.toml"))
    import_from(config.import_path)
    return Host(pooled_host(config, run / "checkpoint" / "sites"))
