"""Imported by a sweep's fork server, which spares each job half a second of importing the client."""

from runner.tracking.weights_and_biases.client import load_client

load_client()
