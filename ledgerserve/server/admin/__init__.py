"""The routes that operate and watch a server."""
