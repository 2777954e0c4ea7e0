"""The labels that point into a text, which `samples.py` defines."""

from .samples import CharacterSpan, TokenAnnotation

__all__ = ["CharacterSpan", "TokenAnnotation"]
