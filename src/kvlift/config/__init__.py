"""Settings: what they are, and how keywords, variables and files give them."""

from kvlift.config.files import MAX_FILE_SIZE, read_small_file
from kvlift.config.foreign import Engine
from kvlift.config.load import load_settings, to_engine_arguments
from kvlift.config.settings import SETTINGS, SETTINGS_WITH_CONFIG, Setting, Settings
from kvlift.config.toml import to_toml
from kvlift.config.values import MAX_FOLDERS, MIN_DISK_SIZE, DiskWrites, Eviction
from kvlift.config.yaml_files import parse_yaml

__all__ = [
    "MAX_FILE_SIZE",
    "MAX_FOLDERS",
    "MIN_DISK_SIZE",
    "SETTINGS",
    "SETTINGS_WITH_CONFIG",
    "DiskWrites",
    "Engine",
    "Eviction",
    "Setting",
    "Settings",
    "load_settings",
    "parse_yaml",
    "read_small_file",
    "to_engine_arguments",
    "to_toml",
]
