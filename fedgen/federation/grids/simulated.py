"""The bookkeeping that the local and Ray grids share: attempts, and retries."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flwr.app import Context, Message

from fedgen.errors import summary
from fedgen.federation.grids.base import Handler, SiteGrid, context_of
from fedgen.federation.messages import code_message
from fedgen.federation.transport import Code
from fedgen.files import WriteError
from fedgen.progress import Notice, Progress, silent

ATTEMPTS = 3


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


class SimulatedGrid(SiteGrid):
    """A grid that calls the sites' handlers itself."""

    def __init__(self, handlers: Mapping[str, Handler], progress: Progress = silent) -> None:
        super().__init__(handlers)
        self._handlers = handlers
        self._progress = progress
        self._failures: Counter[str] = Counter()

    @abstractmethod
    def _attempt(self, awaited: list[str]) -> Mapping[str, Message | Failure]:
        """Work on these messages, the first ones first, and give the outcomes of the attempts that end."""

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        if not (awaited := self._awaited(message_ids)):
            return []
        replies = []
        for message_id, outcome in self._attempt(awaited).items():
            reply = outcome if isinstance(outcome, Message) else self._failed(message_id, outcome)
            if reply is not None:
                del self._unanswered[message_id]
                replies.append(reply)
        return replies

    def _call(self, message_id: str) -> tuple[Handler, Message, Context]:
        message = self._unanswered[message_id]
        return self._handlers[self._receiver(message_id)], message, context_of(message.metadata.dst_node_id)

    def _failed(self, message_id: str, failure: Failure) -> Message | None:
        """The reply, unless the message deserves another attempt."""
        self._failures[message_id] += 1
        is_last = self._failures[message_id] == ATTEMPTS
        self._progress(
            Notice(
                f"Warning: {self._receiver(message_id)} failed on attempt {self._failures[message_id]} "
                f"of {ATTEMPTS} ({failure.cause}); {'giving up' if is_last else 'trying again'}."
            )
        )
        return code_message(Code.FAILED, self._unanswered[message_id]) if is_last else None
