"""Reads pages with a PaddleX pipeline, twice, and times the second pass. usage: pipeline_probe.py CONFIG PAGE..."""

import json
import sys
import time

from paddlex import create_pipeline

pipeline, pages = create_pipeline(sys.argv[1], device="cpu"), sys.argv[2:]
for _ in range(2):
    start = time.perf_counter()
    lines = [["".join(text.split()) for text in result["rec_texts"]] for result in pipeline.predict(pages)]
print(json.dumps({"lines": lines, "ms": 1e3 * (time.perf_counter() - start) / len(pages)}))
