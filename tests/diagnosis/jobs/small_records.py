"""Millions of small objects, in a local of a coroutine."""

import asyncio


async def serve():
    history = {"loss": [], "epochs": [1, 2]}
    while True:
        history["loss"].extend({"step": step + 1000, "value": step / 7} for step in range(5000))  # here
        await asyncio.sleep(0.08)


asyncio.run(serve())
