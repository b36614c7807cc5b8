"""The viewer's web server. It listens on 127.0.0.1, and answers only at the address that holds its token."""

import asyncio
import secrets
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from aiohttp import web

from slmgate.errors import SlmgateError, UsageError
from slmgate.heldout import is_revealed, masked, one_call
from slmgate.progress import log
from slmgate.viewer import corrections, decisions, labelling, overview, runs, table
from slmgate.viewer.rendering import render
from slmgate.viewer.visit import Handler, Page, Redirect, Site, Visit

_PAGES: dict[tuple[str, str], Handler] = {
    ("GET", ""): overview.overview,
    ("GET", "runs"): runs.run_list,
    ("GET", "run"): runs.one_run,
    ("GET", "table"): table.examples_by_model,
    ("GET", "compare"): decisions.comparison,
    ("GET", "decisions"): decisions.decision_list,
    ("GET", "decision"): decisions.one_decision,
    ("GET", "status"): decisions.checklist,
    ("POST", "waive"): decisions.waive,
    ("GET", "corrections"): corrections.pending,
    ("POST", "correct"): corrections.correct,
    ("POST", "withdraw"): corrections.withdraw,
    ("POST", "publish"): corrections.publish,
}
# A shadow's session belongs to the thread that opened it, so these pages have one thread of their own.
_LABELLING: dict[tuple[str, str], Handler] = {
    ("GET", "queues"): labelling.queue_list,
    ("GET", "label"): labelling.screen,
    ("POST", "label"): labelling.label,
    ("POST", "undo"): labelling.undo,
    ("POST", "proceed"): labelling.proceed,
}
_HOSTS = ("127.0.0.1", "localhost")
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'; form-action 'self'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
_UNEXPECTED = "{}. Its message may quote a held-out example, so only `--show-heldout` shows it."
_LARGEST_FORM = 16 * 10**6


class Viewer:
    """Serves a site from a thread of its own, for the length of a `with` block. Port 0 picks a free one."""

    def __init__(self, site: Site, port: int = 0) -> None:
        self.site = site
        try:
            self._socket = socket.create_server((_HOSTS[0], port))
        except OSError as error:
            raise UsageError(f"Port {port} cannot be used: {error.strerror}. --port 0 picks a free one.") from None
        # The token is in the path. A cookie would also be sent to every other server on this machine.
        self._token = secrets.token_urlsafe(24)
        self.url = f"http://{_HOSTS[0]}:{self._socket.getsockname()[1]}/{self._token}/"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._readers, self._labeller = ThreadPoolExecutor(4), ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._labeller.submit(labelling.close_queues, self.site).result()
        self._labeller.shutdown()
        self._readers.shutdown()

    def prepare_overview(self) -> None:
        """Reads the scores of the overview's charts now, while the browser is still opening."""
        self._readers.submit(_respond, overview.overview, Visit(self.site, []))

    async def _start(self) -> None:
        app = web.Application(client_max_size=_LARGEST_FORM)
        app.router.add_route("*", "/{path:.*}", self._answer)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket).start()

    async def _answer(self, request: web.Request) -> web.Response:
        token, slash, name = request.path[1:].partition("/")
        if not (_is_from_this_site(request) and secrets.compare_digest(ascii(token), ascii(self._token))):
            return web.Response(status=403, text="Open the whole address that `slmgate view` printed.\n")
        if not slash:
            return web.Response(status=303, headers={"Location": f"/{self._token}/"})
        route = request.method, name
        if (handler := _PAGES.get(route) or _LABELLING.get(route)) is None:
            return web.Response(status=404, text="There is no such page.\n")
        try:
            fields = await request.post() if request.method == "POST" else request.query
        except (ValueError, LookupError):
            return web.Response(status=400, text="The form cannot be read.\n")
        visit = Visit(self.site, [(key, value) for key, value in fields.items() if isinstance(value, str)])
        threads = self._labeller if route in _LABELLING else self._readers
        return await self._loop.run_in_executor(threads, _respond, handler, visit)


def _is_from_this_site(request: web.Request) -> bool:
    """Another site's page can reach this port under its own host name, or by sending a form. Both are refused.

    The port may be another than ours, as it is at the near end of an SSH tunnel.
    """
    host = request.headers.get("Host", "")
    origin = f"http://{host}"
    name, _, port = host.partition(":")
    is_local = name in _HOSTS and (port.isdecimal() or not port)
    return is_local and request.headers.get("Origin", origin) == origin


def _respond(handler: Handler, visit: Visit) -> web.Response:
    with visit.cleanup, one_call(visit.site.show_heldout):
        try:
            answer = handler(visit)
            if isinstance(answer, Redirect):
                return web.Response(status=303, headers={"Location": answer.to, **_HEADERS})
            return _html(answer, visit, 200)
        except SlmgateError as error:
            return _html(Page("problem.html", {"problem": masked(str(error))}), visit, 400)
        except Exception as error:
            # Its message may quote an example that no dataset has made known to `masked`.
            problem = f"{type(error).__name__}: {error}" if is_revealed() else _UNEXPECTED.format(type(error).__name__)
            log.warning("A page failed: %s", problem)
            return _html(Page("problem.html", {"problem": problem}), visit, 500)


def _html(page: Page, visit: Visit, status: int) -> web.Response:
    return web.Response(status=status, text=render(page, visit), content_type="text/html", headers=_HEADERS)
