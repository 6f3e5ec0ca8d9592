"""What a site decides for itself: its own file, and the policy in it."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from umbel.common.config import DEVICE_PATTERN, Config
from umbel.common.files import safe_name
from umbel.common.overrides import anchor_paths
from umbel.common.settings import Settings, parse, read_toml
from umbel.tasks import TASKS

SITE_FORMAT = 1
Figure = Literal["examples", "loss", "cosine", "evaluation", "errors", "adaptation"]


class Policy(Settings):
    """The site's terms. No server can override them."""

    unit: Literal["none", "client", "provider"] = Field("none", description="The weakest privacy that is accepted.")
    epsilon: float | None = Field(None, gt=0, description='The total over all runs. Needs `unit = "provider"`.')
    delta: float = Field(1e-5, gt=0, lt=1, description="The delta at which the total is held.")
    min_noise_multiplier: float = Field(0.0, ge=0, description="The least noise that is accepted.")
    figures: tuple[Figure, ...] | None = Field(
        None,
        description="What else may leave. Unset: all; at client level not `adaptation`; at provider level none.",
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epsilon and self.unit != "provider":
            raise ValueError(
                "a site can hold a total epsilon only for noise that it adds itself; set unit = 'provider'"
            )
        if self.min_noise_multiplier and self.unit == "none":
            raise ValueError("min_noise_multiplier needs a unit; set unit = 'client' or 'provider'")
        return self

    def allows(self, figure: Figure) -> bool:
        if self.figures is not None:
            return figure in self.figures
        return self.unit == "none" or (self.unit == "client" and figure != "adaptation")


class Allowed(Settings):
    """What the server's plan may make this site import or load."""

    tasks: tuple[str, ...] = Field(("image",), description="Task names, and `module:Class` names.")
    codecs: tuple[str, ...] = Field((), description="`module:Class` names. Built-in codecs are always allowed.")
    pretrained: tuple[str, ...] = Field((), description="Names or folders of pretrained models.")


class Connection(Settings):
    address: str = Field(description="The coordinator's Fleet API, as `HOST:PORT`.")
    ca_path: Path | None = Field(None, description="The federation's CA certificate.")
    key_path: Path | None = Field(None, description="This site's private key.")


class HostSettings(Settings):
    """What a process needs in order to play sites."""

    state_path: Path = Field(description="The folder for residuals, stored replies and the privacy ledger.")
    device: str | None = Field(None, pattern=DEVICE_PATTERN, description="Unset: the experiment's `train.device`.")
    task: dict[str, Any] = Field(
        {}, description="`path` and the task's other site keys. Any further key is one that the experiment must match."
    )
    pooled: bool = Field(False, description="The data is every site's, and this one takes its share. For trials.")
    import_path: Path | None = Field(None, description="A folder with the site's own modules.")
    allow: Allowed = Allowed()
    policy: Policy = Policy()

    def ledger_path(self, site: str) -> Path:
        """A real site has one ledger for its data, whatever it is called. Pooled sites each have their own."""
        return self.state_path / (f"ledger-{safe_name(site)}.jsonl" if self.pooled else "ledger.jsonl")


class SiteSettings(HostSettings):
    """A `site.toml`."""

    format: int = Field(SITE_FORMAT, ge=1, le=SITE_FORMAT, description="The version of this file's format.")
    name: str = Field(min_length=1, max_length=100, description="The name that the site's key is registered under.")
    connection: Connection | None = None


def pooled_host(config: Config, state: Path) -> HostSettings:
    """Settings for sites that the experiment's own author plays, which allow whatever it names."""
    task = TASKS.build(config.task, section="task")
    allow = Allowed(
        tasks=(config.task.name,),
        codecs=(config.uplink.codec, config.downlink.codec),
        pretrained=tuple(filter(None, (getattr(task, key) for key in task.pretrained_keys))),
    )
    own = {key: value for key, value in config.task.options.items() if key in task.own_keys()}
    return HostSettings(state_path=state, task=own, pooled=True, import_path=config.import_path, allow=allow)


def read_site_file(path: Path) -> SiteSettings:
    return parse(SiteSettings, anchor_paths({"state_path": "state", **read_toml(path)}, path.parent))
