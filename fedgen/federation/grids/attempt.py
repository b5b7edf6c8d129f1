"""One call of a site's handler, and how it ended."""

from dataclasses import dataclass

from flwr.app import Context, Message, RecordDict

from fedgen.federation.grids.base import Handler
from fedgen.files import WriteError

MAX_CAUSE_LENGTH = 300


@dataclass(frozen=True)
class Success:
    reply: Message
    state: RecordDict


@dataclass(frozen=True)
class Failure:
    """`cause` may quote private data: it is for the simulation's user, never for a message."""

    cause: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        text = " ".join(str(error).split())[:MAX_CAUSE_LENGTH].rstrip(".")
        return cls(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def attempt(handler: Handler, message: Message, context: Context) -> Success | Failure:
    """Call the handler. A disk that cannot be written is not the site's failure, so that error is raised."""
    message_id = message.metadata.message_id
    try:
        reply = handler(message, context)
    except WriteError:
        raise
    except Exception as error:
        return Failure.of(error)
    if not isinstance(reply, Message) or reply.metadata.reply_to_message_id != message_id:
        return Failure("its handler returned no reply to the message")
    return Success(reply, context.state)
