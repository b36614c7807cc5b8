import shutil
import urllib.error
import urllib.parse
import urllib.request
from contextlib import ExitStack, chdir

import pytest
from support.browser import chromium
from support.viewing import make_project

from slmgate.viewer.server import Viewer
from slmgate.viewer.visit import Site


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.delenv("SLMGATE_HOME", raising=False)
        return folder, make_project()


@pytest.fixture
def runs(original, project):
    """Fills the project with three models' runs and two gates, and gives each model's run id."""
    shutil.copytree(original[0], project, dirs_exist_ok=True)
    return original[1]


@pytest.fixture
def serve(project):
    """Starts a viewer on the project, and gives its address."""
    with ExitStack() as stack:
        yield lambda **site: stack.enter_context(Viewer(Site(by="reviewer", **site))).url


@pytest.fixture
def fetch():
    """The status and text of a page. With a `form`, it is a POST."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(url, form=None, **headers):
        body = None if form is None else urllib.parse.urlencode(form, doseq=True).encode()
        try:
            with opener.open(urllib.request.Request(url, body, headers)) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    return fetch


@pytest.fixture(
    params=[(1280, "light"), (390, "dark")],
    ids=["desktop", "phone-dark"],
)
def browse(browser, request):
    """Opens an address. The test fails if a page errs, is wider than the screen, or asks another site for anything."""
    width, scheme = request.param
    context, faults = browser.new_context(viewport={"width": width, "height": 800}, color_scheme=scheme), []
    context.add_init_script(
        "addEventListener('load', () => document.documentElement.scrollWidth > innerWidth && console.error('too wide'))"
    )

    def browse(url):
        page, site = context.new_page(), "/".join(url.split("/")[:3])
        page.on("pageerror", lambda fault: faults.append(str(fault)))
        page.on("console", lambda fault: faults.append(f"{page.url}: {fault.text}"))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda sent: sent.url.startswith(site) or faults.append(sent.url))
        page.goto(url)
        return page

    yield browse
    context.close()
    assert faults == []
