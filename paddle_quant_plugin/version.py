"""The release's version, which results record and the cache's keys digest."""

__version__ = "0.2.0"
