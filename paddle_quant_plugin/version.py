"""The version of this package. Each quantized folder records it, and it is part of every cache key."""

__version__ = "0.2.0"
