"""What pays, judged from the size of the work and never from a clock, so that a seed gives the same run."""

from dataclasses import dataclass

# In seconds, on one core. They need only be about right.
COMPILING = 1.5
SAVED_PER_STEP, SAVED_PER_ACTION, SAVED_PER_MULTIPLICATION = 1.2e-3, 1e-4, 2e-10
# The same for torch's compiler on a GPU, going by SAC and FlashSAC on an H100.
COMPILING_FOR_GPU, SAVED_PER_GPU_STEP = 40.0, 2e-4
# The multiplications from which a second thread gains. Torch's take longer to wake than a compiled graph's.
WIDE_COMPILED, WIDE_EAGER = 20_000_000, 100_000_000


@dataclass(frozen=True)
class Workload:
    """All that a run will ask of an executor."""

    optimiser_steps: int = 0
    actions: int = 0  # calls of the policy
    multiplications: int = 0  # in the forward passes of one optimiser step
    has_large_images: bool = False
    has_epochs: bool = False  # its steps go over one batch together, and can share one graph

    def is_wide(self, compiled: bool) -> bool:
        return self.has_large_images or self.multiplications >= (WIDE_COMPILED if compiled else WIDE_EAGER)

    @property
    def pays_to_compile_on_a_gpu(self) -> bool:
        """Compiling splits epochs into a launch for each step, which may cost as much as it saves."""
        if self.has_large_images or self.has_epochs:
            return False
        return self.optimiser_steps * SAVED_PER_GPU_STEP >= COMPILING_FOR_GPU

    @property
    def why_not_compile(self) -> str | None:
        if self.has_large_images:
            return "convolutions are nearly all of its work"
        saved = self.optimiser_steps * (SAVED_PER_STEP + SAVED_PER_MULTIPLICATION * self.multiplications)
        saved += self.actions * SAVED_PER_ACTION
        return "the run is too short to gain from compiling" if saved < COMPILING else None
