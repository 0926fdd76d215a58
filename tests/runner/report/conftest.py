from tests.runner.tracking.conftest import client, server

__all__ = ["client", "server"]
