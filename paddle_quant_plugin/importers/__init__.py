"""Finds and reads models that other libraries saved: their files, configs, tokenizers, adapters and tensor names."""
