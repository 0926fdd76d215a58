"""How Hydra reads the folder given as --config-dir."""

import re
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult

from collectors.errors import InputError

WHOLE_CONFIG_GROUPS = ("experiment/", "preset/")


class UserFolder(FileConfigSource):
    """Hydra's own reader misses a `# @package` line that follows a comment or a byte-order mark."""

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        result = super().load_config(config_path)
        if header := re.search(r"^\s*#\s*@package\s+(\S+)", text, re.MULTILINE):
            result.header["package"] = header[1]
        elif config_path.startswith(WHOLE_CONFIG_GROUPS):
            result.header["package"] = "_global_"
        return result
