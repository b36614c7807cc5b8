"""Finds out what kind of server answers at an address."""

import asyncio
import time

from slmgate.backends.served.client import Client, Failure
from slmgate.backends.served.endpoint import Endpoint, below
from slmgate.backends.served.llama_server import LlamaCppServer, Props
from slmgate.backends.served.ollama import OllamaServer, Tags, Version
from slmgate.backends.served.replies import Listing
from slmgate.backends.served.server import Server
from slmgate.backends.served.settings import ServedSettings
from slmgate.backends.served.vllm import VllmServer

_POLL_SECONDS = 0.05


async def recognise(client: Client, endpoint: Endpoint, settings: ServedSettings) -> Server:
    """Waits for a server that says it is loading."""
    deadline = time.monotonic() + settings.timeout
    while True:
        try:
            return await _recognise(client, endpoint, settings)
        except Failure as failure:
            if failure.status != 503 or time.monotonic() > deadline:
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def _recognise(client: Client, endpoint: Endpoint, settings: ServedSettings) -> Server:
    try:
        async with asyncio.TaskGroup() as probes:
            listing = probes.create_task(client.probe(endpoint, below(endpoint.api, "models"), Listing))
            props = probes.create_task(client.probe(endpoint, below(endpoint.root, "props"), Props))
            version = probes.create_task(client.probe(endpoint, below(endpoint.root, "api/version"), Version))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    listed = (listing.result() or Listing([])).data
    owners = {model.owned_by for model in listed}
    kind = Server
    # llama-server's router holds several models, and /props describes none of them.
    if (props.result() or "llamacpp" in owners) and len(listed) <= 1:
        kind = LlamaCppServer
    elif "vllm" in owners:
        kind = VllmServer
    elif version.result():
        tags = await client.probe(endpoint, below(endpoint.root, "api/tags"), Tags)
        kind = OllamaServer if tags else Server
    server = kind(client, endpoint, settings, listed)
    server.identity = await server.read_identity()
    return server
