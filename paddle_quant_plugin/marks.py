"""How a quantized folder is told from a float one. The host patches need this without the rest of the package."""

MANIFEST_NAME = "quantization.json"
# PaddleNLP refuses a config whose algorithm it does not know, and prints the name: without us, nothing loads.
CONFIG_MARKER = {"weight_quantize_algo": "needs-paddle-quant-plugin"}


def is_marked(quantization_config: object) -> bool:
    return isinstance(quantization_config, dict) and CONFIG_MARKER.items() <= quantization_config.items()
