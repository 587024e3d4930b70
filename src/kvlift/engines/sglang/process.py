"""What the patches hand on to the linker or the storage backend, which SGLang constructs later in the same process."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvlift.errors import ConfigError

if TYPE_CHECKING:
    from kvlift.engines.sglang.loaded_model import SGLangModel
    from kvlift.engines.sglang.storage_contexts import StorageContexts
    from kvlift.transfer.cuda.reservation import GpuReservation


@dataclass
class ProcessState:
    model: "SGLangModel | None" = None
    gpu_reservation: "GpuReservation | None" = None
    """Memory that is held for the linker while SGLang sizes its pools."""
    storage_contexts: "StorageContexts | None" = None
    """Where the patches note requests for the storage backend. None with the linker, or if it can't be told of them."""
    plugin_error: ConfigError | None = None
    """Why the patches could not be installed."""

    def require_model(self) -> "SGLangModel":
        """Raises `ConfigError` if the patches did not see the model being loaded."""
        if self.model:
            return self.model
        if self.plugin_error:
            raise self.plugin_error
        raise ConfigError(
            "kvlift's plug-in did not see SGLang load the model: pip install kvlift into SGLang's environment, "
            "add kvlift to SGLANG_PLUGINS if that is set, and attach kvlift at start"
        )

    def release_gpu_memory(self) -> None:
        if self.gpu_reservation:
            self.gpu_reservation.release()


this_process = ProcessState()
