"""The Flower ClientApp: a site answers a job, or each round of one, with one release."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedgen.federation import messages
from fedgen.federation.site import Site


def client_app(find_site: Callable[[Context], Site], *, by_path: bool = False) -> ClientApp:
    """With `by_path`, a reply names the stored release, for a caller that sends the file by itself.

    A refusal or failure is raised. Whoever runs the app turns it into a code before it leaves the site.
    """
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        site = find_site(context)
        request = messages.read_job(message)
        asked = request.id, site.read_job(request.job), request.round, request.start
        if by_path:
            return messages.file_message(site.stored_answer(*asked), message)
        return messages.release_message(site.answer(*asked), message)

    return app


def handle(site: Site, message: Message, context: Context) -> Message:
    """Unlike a ClientApp, `partial(handle, site)` can be pickled and sent to a worker."""
    return client_app(lambda _: site)(message, context)
