"""The parts that the server and the sites both build: the compression codecs, and any attack or custom query."""

import inspect
from functools import cache, cached_property
from pathlib import Path

from torch import Tensor

from umbel.algorithms import ALGORITHMS, ServerRound
from umbel.common.codecs import CodecContext
from umbel.common.codecs.channel import Channel
from umbel.common.config.schema import TrainConfig
from umbel.common.model.layout import Weights, digest
from umbel.common.model.schedule import LEAST_DISTANCE, learning_rate
from umbel.common.seeding import Part
from umbel.common.wire.binary import Bytes
from umbel.queries.interface import query_of
from umbel.tasks import TASKS
from umbel.tasks.context import ModelContext


class Components:
    """A run's compression codecs and plug-ins, which the server and each site build alike around their model.

    Attributes:
        context: The model.
        uplink: The codec of the sites' updates.
        downlink: The codec of the server's weights.
        attack: What the faulty sites of a simulation do, if it has any.
        query: The user's query that takes the place of training, if the run has one.
        solver: The method that fits the model from exact sums in place of training, if the task has one.
        shares_model: Whether there is a global model. Under a query like FedProto each site has only its own.
        sends_patches: Whether the server sends compressed changes to the weights, and not the weights themselves.
        code_digest: A digest of the modules of the task, the algorithm and the query, which the ends compare.
        own_code: A digest of the module of each of the user's classes, by the class's name.
    """

    def __init__(self, context: ModelContext) -> None:
        config = context.config
        self.context = context
        self.uplink, self.downlink = (
            Channel(
                codec,
                link,
                model=context.model,
                layout=context.layout,
                synthetic=context.task.synthetic_shape(),
                seed=config.seed,
            )
            for codec, link in ((context.choices.uplink, config.uplink), (context.choices.downlink, config.downlink))
        )
        self.attack = context.choices.attack
        self.query = query_of(config)
        self.solver = context.task.build_solver()
        self.shares_model = not (self.query and self.query.own_models)
        self.sends_patches = self.downlink.codec.lossy and not self.downlink.codec.keyed
        kinds = [type(each) for each in (context.task, context.algorithm.algorithm, self.query) if each is not None]
        self.code_digest = digest(_source(kind) for kind in kinds if kind not in ALGORITHMS.builtin.values())
        own = [kind for kind in kinds if not (TASKS.is_builtin(kind) or ALGORITHMS.is_builtin(kind))]
        self.own_code = {kind.__name__: digest([_source(kind)]).hex() for kind in own}

    @cached_property
    def sites_keep_state(self) -> bool:
        """Whether a site must keep state between rounds, such as an optimiser's, personal layers or error feedback."""
        context = self.context
        for_codecs = self.uplink.feeds_back or self.uplink.codec.keeps_state or self.sends_patches
        for_algorithm = context.algorithm.keeps_client_state or context.algorithm.keeps_personal_model
        for_training = context.config.train.keep_optimizer or bool(context.layout.site_only)
        for_plugins = self.query is not None or (self.attack is not None and self.attack.keeps_state)
        in_quafl = context.config.round_kind.exchanges_models
        return any((for_codecs, for_algorithm, for_training, for_plugins, in_quafl, context.privacy.first_site_state()))

    def patched(self, vector: Tensor, patch: Bytes, number: int) -> Tensor:
        """Return the global parameters `vector` plus `patch`, the server's compressed change for round `number`.

        The server and the sites all compute them here, so that their copies stay identical.
        """
        change = self.downlink.codec.decode(patch, self.patch_context(vector, number))
        return self.context.layout.rounded(vector + change)

    def patch_context(
        self, vector: Tensor, number: int, *purpose: Part, state: dict[str, Tensor] | None = None
    ) -> CodecContext:
        """Return what the codec needs to encode or decode round `number`'s change to the global parameters `vector`."""
        # The first buffers stand in, since a site that is catching up never saw those of the rounds that it missed.
        reference = Weights(vector, self.context.initial.buffers)
        return self.downlink.context(reference, *purpose, number=number, state=state)

    def server_round(self, train: TrainConfig, number: int, weights: Tensor) -> ServerRound:
        """Return what the federated algorithm's server-side methods are told of a round: its weights and client rate.

        `train` must be the training settings that the sites were sent, since their learning rate is computed from it.
        """
        rate = max(learning_rate(train, round_number=number, step=0, steps=train.steps or 1), LEAST_DISTANCE)
        return ServerRound(round=number, weights=weights, client_lr=rate, named=self.context.layout.named)


@cache
def _source(kind: type) -> bytes:
    """Return the source of the file that defines a class, with uniform line ends, for hashing. Empty if it has none.

    It is cached, since the process goes on running the old code if the file is edited.
    """
    try:
        return b"\n".join(Path(inspect.getfile(kind)).read_bytes().splitlines())
    except (OSError, TypeError):  # a class from a notebook has no file
        return b""
