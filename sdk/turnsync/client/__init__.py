"""The one asyncio driver, and the async and blocking clients on top of it."""
