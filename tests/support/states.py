"""What a simulation's sites hold."""

import torch

from umbel.client.records.store import SiteStore
from umbel.server.folder import RunFolder


def site_state(folder, site):
    """The state after the site's last update that the server used, if it has one."""
    run = RunFolder(folder)
    store = SiteStore(run.sites_path, run.status()["id"], site, torch.device("cpu"))
    return store.load(run.accepted(run.checkpoint()).token(site))
