"""The server's end of the downlink, which sends the global model to the sites, whole or as compressed patches."""

from collections.abc import Callable
from functools import cache, partial

from torch import Tensor

from umbel.common.model.layout import Layout, Weights
from umbel.common.model.nested import to_device
from umbel.common.round import Member, Question
from umbel.common.storage.state import State
from umbel.common.wire.binary import sized, varint
from umbel.common.wire.frames import Form, seal
from umbel.server.sites.accepted import Accepted
from umbel.tasks.components import Components


def whole_model(layout: Layout, weights: Weights) -> bytes:
    """Return the body of an instruction that carries all of the model's shared tensors, uncompressed."""
    weights = weights.on_host
    return seal(Form.WHOLE, [layout.pack_buffers(weights.buffers), layout.pack_vector(weights.vector)])


def low_rank_models(components: Components, weights: Weights) -> Callable[[int], Question]:
    """Return a function that gives the message with only the first components of the adapters, for a site's rank."""

    @cache
    def of_rank(rank: int) -> Question:
        portion = components.context.at_rank(rank)
        layout = portion.layout
        own = portion.of(weights.on_host)
        body = seal(Form.LOW_RANK, [varint(rank), layout.pack_buffers(own.buffers), layout.pack_vector(own.vector)])
        return Question(body, layout.digest(own))

    return of_rank


class WholeModel:
    """Builds messages that send a site the global weights uncompressed, for evaluation or adaptation after training.

    Calling an instance with a site returns that site's message. It also names the site's last update that the server
    used, so that the site knows which of its saved states to load.
    """

    def __init__(self, components: Components, weights: Weights, accepted: Accepted) -> None:
        layout = components.context.layout
        weights = layout.rounded_weights(weights)
        self.body = whole_model(layout, weights) if components.shares_model else b""
        self._digest = layout.digest(weights)
        self._accepted = accepted
        self._of_rank = low_rank_models(components, weights)

    def __call__(self, site: Member) -> Question:
        if rank := site.introduction.lora_rank:
            return self._of_rank(rank)._replace(accepted=self._accepted.token(site.name))
        return Question(self.body, self._digest, self._accepted.token(site.name))


class Downlink:
    """Encodes the global model for the sites, and tracks `reference`: the weights that the sites decode from it.

    Version N is the model after round N. With a downlink codec, each version is the previous one plus a patch, which is
    the compressed difference between the server's weights and `reference`. Whatever compression leaves out is still in
    that difference in the next round, which gives the server error feedback.
    """

    def __init__(self, components: Components, first: Weights) -> None:
        self._components = components
        self._layout = components.context.layout
        self._patches: list[bytes] = []  # the latest patches, as many as are together smaller than the model
        self._codec_state: dict[str, Tensor] = {}
        self._whole_size = sum(slot.size * slot.dtype.itemsize for slot in self._layout.shared)
        self._set(0, self._layout.rounded_weights(first))
        self.first_digest = self.digest

    def publish(self, version: int, weights: Weights) -> None:
        """Make these global weights the model that sites are sent from now on, and encode the patch to it, if any."""
        if version == self.version:
            return
        components = self._components
        held = self.reference.vector
        if not components.sends_patches:
            self._set(version, self._layout.rounded_weights(weights))
            return
        message = components.patch_context(held, version, version, "downlink", state=self._codec_state)
        patch = components.downlink.encode(weights.vector - held, message)
        self._patches.append(sized(patch))
        while sum(map(len, self._patches)) >= self._whole_size:
            del self._patches[0]
        self._set(version, Weights(components.patched(held, patch, version), weights.buffers))

    def body(self, held: int | None = None) -> bytes:
        """Return the smallest message that brings a site from the version `held`, if any, to the current version."""
        missed = None if held is None or not self._components.sends_patches else self.version - held
        if missed is None or missed > len(self._patches):
            return self.whole()
        if missed not in self._bodies:
            buffers = self._layout.pack_buffers(self.reference.buffers)
            patches = self._patches[len(self._patches) - missed :]
            self._bodies[missed] = seal(Form.PATCHES, [buffers, varint(missed), *patches])
        return self._bodies[missed]

    def state(self) -> State:
        if not self._components.sends_patches:
            return {}  # the reference follows from the server's weights
        held = {"version": self.version, "reference": self.reference.state(), "patches": self._patches}
        return {**held, "first_digest": self.first_digest, "codec": self._codec_state}

    def restore(self, state: State) -> None:
        if state:
            self._patches = state["patches"]
            self.first_digest = state["first_digest"]
            self._codec_state = to_device(state["codec"], self._components.context.device)
            self._set(state["version"], Weights(**state["reference"]).to(self._components.context.device))

    def _set(self, version: int, reference: Weights) -> None:
        self.version = version
        self.reference = reference
        self.digest = self._layout.digest(reference)
        self._bodies: dict[int, bytes] = {}
        self.of_rank = low_rank_models(self._components, reference)
        self.whole = cache(partial(whole_model, self._layout, reference))  # open calls keep their own version's
