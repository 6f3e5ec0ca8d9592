"""A user's own query, small enough to check against a direct computation at real sites."""

import torch

import umbel

from .tasks import WIDTH


class InputMean(umbel.Query):
    """Finds the mean of the sites' inputs, and counts the answers of each site in the site's own state."""

    def parts(self, model):
        whole = torch.zeros((), dtype=torch.int64)
        return {"sum": torch.zeros(WIDTH, dtype=torch.float64), "count": whole, "answers": whole}

    def answer(self, question, site):
        site.state["answers"] = site.state.get("answers", torch.tensor(0)) + 1
        total = sum(batch[0].double().sum(0) for batch in site.batches())
        return {"sum": total, "count": len(site.data), "answers": site.state["answers"]}

    def finish(self, state, total, server):
        server.metrics["mean"] = (total["sum"] / total["count"]).mean()
        server.metrics["answers"] = total["answers"]
        return state
