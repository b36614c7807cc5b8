"""The least that a client can do: URL DATA. It scores nothing and stores nothing."""

import asyncio
import json
import sys
from pathlib import Path

import aiohttp


async def main(url, data):
    questions = (json.loads(line)["input"] for line in Path(data).read_text().splitlines())

    async def work(session):
        for question in questions:
            body = {"model": "m", "messages": [{"role": "user", "content": question}], "temperature": 0}
            async with session.post(f"{url}/chat/completions", json=body) as response:
                await response.json()

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(work(session) for _ in range(32)))


asyncio.run(main(*sys.argv[1:]))
