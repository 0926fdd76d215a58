"""A whole backend, for a library that knows nothing of Gymnasium's registry. An id is an episode's length."""

from collectors.envs.backends.interface import Backend
from collectors.errors import SetupError
from tests.collectors.tiny_envs import vector_of_counters


class Counting(Backend):
    def look_up(self, recipe):
        if not recipe.id.isdecimal():
            raise SetupError(f"{recipe.id!r} is no length")

    def build(self, seeds, first):
        return self.wrap(
            self.create(vector_of_counters, [int(self.recipe.id)] * len(seeds), mode="same_step")
        )
