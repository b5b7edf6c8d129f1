"""The bookkeeping that the local and Ray grids share: waiting messages, retries and replies."""

import itertools
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass

from flwr.app import Context, Message, RecordDict

from fedgen.errors import summary
from fedgen.federation.grids.base import Handler, SiteGrid
from fedgen.federation.grids.flower_private import set_message_id
from fedgen.federation.messages import code_message
from fedgen.federation.transport import Code
from fedgen.files import WriteError
from fedgen.progress import Notice, Progress, silent


@dataclass(frozen=True)
class Failure:
    """`cause` may quote private data: it is for the simulation's user, never for a message."""

    cause: str


def attempt(handler: Handler, message: Message, context: Context) -> Message | Failure:
    """Call the handler. A disk that cannot be written is not the site's failure, so that error is raised."""
    message_id = message.metadata.message_id
    try:
        reply = handler(message, context)
    except WriteError:
        raise
    except Exception as error:
        return Failure(summary(error))
    if not isinstance(reply, Message) or reply.metadata.reply_to_message_id != message_id:
        return Failure("its handler returned no reply to the message")
    return reply


ATTEMPTS = 3


@dataclass
class Delivery:
    """A message that has no reply yet."""

    message: Message
    failures: int = 0

    @property
    def id(self) -> str:
        return self.message.metadata.message_id

    @property
    def node_id(self) -> int:
        return self.message.metadata.dst_node_id


class SimulatedGrid(SiteGrid):
    """A grid that calls the sites' handlers itself. A site keeps no state in its context."""

    def __init__(self, handlers: Mapping[str, Handler], progress: Progress = silent) -> None:
        super().__init__(handlers)
        self._handlers = handlers
        self._progress = progress
        self._serials = itertools.count(1)
        self._pending: dict[str, Delivery] = {}
        self._replies: dict[str, Message] = {}

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        accepted = {}
        for message in messages:
            if message.metadata.dst_node_id not in self._names:
                raise ValueError(f"This grid has no node {message.metadata.dst_node_id}.")
            message_id = str(next(self._serials))
            set_message_id(message, message_id)
            # The sender may go on changing its records. Arrays are immutable bytes, which a copy shares.
            accepted[message_id] = Delivery(deepcopy(message))
        self._pending |= accepted
        return list(accepted)

    def withdraw(self, message_ids: Iterable[str]) -> None:
        for message_id in message_ids:
            self._pending.pop(message_id, None)
            self._replies.pop(message_id, None)

    def close(self) -> None:
        self.withdraw([*self._pending, *self._replies])

    def _call(self, delivery: Delivery) -> tuple[Handler, Message, Context]:
        site = self.site_name(delivery.node_id)
        context = Context(self.run.run_id, delivery.node_id, {"site": site}, RecordDict(), run_config={})
        return self._handlers[site], delivery.message, context

    def _settle(self, delivery: Delivery, outcome: Message | Failure) -> None:
        """Record an attempt. The message stays pending if it deserves another."""
        if isinstance(outcome, Message):
            self._answer(delivery, outcome)
            return
        delivery.failures += 1
        last = delivery.failures == ATTEMPTS
        if last:
            self._answer(delivery, code_message(Code.FAILED, delivery.message))
        self._progress(
            Notice(
                f"Warning: {self.site_name(delivery.node_id)} failed on attempt {delivery.failures} "
                f"of {ATTEMPTS} ({outcome.cause}); {'giving up' if last else 'trying again'}."
            )
        )

    def _answer(self, delivery: Delivery, reply: Message) -> None:
        del self._pending[delivery.id]
        self._replies[delivery.id] = reply

    def _take_replies(self, wanted: set[str]) -> list[Message]:
        ready = [message_id for message_id in self._replies if message_id in wanted]
        return [self._replies.pop(message_id) for message_id in ready]
