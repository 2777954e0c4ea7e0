"""The benchmarks, which `python -m benchmarks` runs. They use only the plugin's public interfaces."""
