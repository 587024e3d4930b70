"""Settings: what they are, and how keywords, variables and files give them."""

from kvlift.config.files import MAX_FILE_SIZE, read_small_file
from kvlift.config.foreign import Engine
from kvlift.config.load import for_engine, load_settings
from kvlift.config.settings import SETTINGS, SETTINGS_WITH_CONFIG, Setting, Settings
from kvlift.config.toml import to_toml
from kvlift.config.values import LEAST_DISK, MAX_FOLDERS, Eviction, Writes
from kvlift.config.yaml_files import parse_yaml

__all__ = [
    "LEAST_DISK",
    "MAX_FILE_SIZE",
    "MAX_FOLDERS",
    "SETTINGS",
    "SETTINGS_WITH_CONFIG",
    "Engine",
    "Eviction",
    "Setting",
    "Settings",
    "Writes",
    "for_engine",
    "load_settings",
    "parse_yaml",
    "read_small_file",
    "to_toml",
]
