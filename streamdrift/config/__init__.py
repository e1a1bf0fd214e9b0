"""One monitor's settings: the Pydantic model, and the functions that load it."""

from streamdrift.config.loading import load_config, parse_config
from streamdrift.config.model import Config

__all__ = ["Config", "load_config", "parse_config"]
