import os
from unittest import mock

import pytest

from runner.tracking.weights_and_biases.client import load_client
from tests.runner.wandb_server import WandbServer


@pytest.fixture
def client():
    """A client that reads the environment afresh, and leaves it as it was."""
    wandb = load_client()
    wandb.teardown()  # first, or the address of an earlier test's service would be put back afterwards
    with mock.patch.dict(os.environ):
        yield wandb
        wandb.teardown()


@pytest.fixture
def server(client):
    """A loopback server to which the client is logged in."""
    with WandbServer() as server:
        os.environ.update(server.environment)
        yield server
        client.teardown()
