"""The Flower ClientApp: a site answers a job, or each round of one, with one release."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedgen.federation import messages
from fedgen.federation.site import Site


def handle(site: Site, message: Message, context: Context, *, by_path: bool = False) -> Message:
    """With `by_path`, the reply names the stored release, for a caller that sends the file by itself.

    A refusal or failure is raised, and the caller turns it into a code before it leaves the site. Unlike a
    ClientApp, `partial(handle, site)` can be pickled and sent to a worker.
    """
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        request = messages.read_job(message)
        job = site.asked_job(request.id, request.job, request.round)
        asked = request.id, job, request.round, request.start
        if by_path:
            return messages.reply(message, file=str(site.stored_answer(*asked)))
        return messages.reply(message, release=site.answer(*asked))

    return app(message, context)
