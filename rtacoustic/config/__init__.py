"""The configuration: typed sections and their YAML loader."""

from rtacoustic.config.load import load_config
from rtacoustic.config.schema import Config

__all__ = ["Config", "load_config"]
