"""The run settings and instructions that a site accepts if it is strict: it demands provider- or example-level privacy.

docs/strict-sites.md says why each entry tells the server nothing. Anything else is refused until it is listed both
here and there.
"""

from umbel.client.policy.refusal import Refusal
from umbel.client.settings import Policy
from umbel.common.config.overrides import dotted
from umbel.common.config.schema import Plan
from umbel.common.wire.frames import SUM_STEPS, Action

ACTIONS = (
    Action.POLL,
    Action.JOIN,
    Action.REJOIN,
    Action.TRAIN,
    Action.EVALUATE,
    Action.ASSESS,
    Action.NOTICE,
    Action.ADAPT,
    Action.DELIVER,
    *SUM_STEPS,
)
OPEN_SECTIONS = ("task", "algorithm", "uplink", "downlink")  # their keys belong to a class that `[allow]` lists
PLAN_KEYS = {
    "": "format conventions run seed site_data site_keys strategy weighting validation evaluation_batch_size",
    "clients.": "count per_round sites partition alpha bins shards holdout classes seed split stratify",
    "train.": (
        "optimizer lr momentum weight_decay batch_size epochs steps schedule schedule_rounds power milestones gamma "
        "accumulate warmup_steps keep_optimizer clip_grad_norm proximal precision device gpus workers"
    ),
    "lora.": "rank ranks alpha dropout targets train dora freeze_a alternate adapters",
    "privacy.": (
        "unit clip epsilon noise_multiplier delta accountant sample_rate providers_per_round project batchnorm seeded "
        "noise clip_quantile"
    ),
    "secure_aggregation.": "enabled threshold colluders adversary bits",
    "faults.": "share kind scale deviations",
}


def require_listed_action(action: Action) -> None:
    if action not in ACTIONS:
        raise Refusal(f"policy.unit: a strict site takes no {action.name} instruction", code="unlisted-action")


def require_listed_plan(plan: Plan, policy: Policy) -> None:
    """Refuse a run that sets a key not listed as safe for differential privacy, or exceeds the site's work caps."""
    listed = {section + key for section, keys in PLAN_KEYS.items() for key in keys.split()}
    for key in dotted(plan.table()):
        if key not in listed and key.partition(".")[0] not in OPEN_SECTIONS:
            raise Refusal(f"policy.unit: a strict site doesn't let the server set {key}", code="unlisted-key")
    train = plan.train
    if train.workers:
        raise Refusal("policy.unit: a strict site doesn't let the server set train.workers")
    if (policy.max_steps or policy.max_units) and not train.steps:
        raise Refusal("policy: an epoch's work depends on the data, and this site caps its work; set train.steps")
    for key, value in (("steps", train.steps), ("batch_size", train.batch_size * train.accumulate)):
        cap = getattr(policy, f"max_{key}")
        if cap and value and value > cap:
            times = " times train.accumulate" if key == "batch_size" and train.accumulate > 1 else ""
            raise Refusal(f"policy.max_{key}: the run has train.{key}{times} = {value}, over {cap}")
