"""Reads pages with PaddleX pipelines that take turns. usage: pipeline_probe.py CONFIG CONFIG PAGE..."""

import json
import statistics
import sys
import time

from paddlex import create_pipeline

pipelines, pages = [create_pipeline(each, device="cpu") for each in sys.argv[1:3]], sys.argv[3:]
results = [{"passes": []} for _ in pipelines]
for _ in range(6):
    for pipeline, result in zip(pipelines, results, strict=True):
        start = time.perf_counter()
        result["lines"] = [["".join(text.split()) for text in page["rec_texts"]] for page in pipeline.predict(pages)]
        result["passes"].append(1e3 * (time.perf_counter() - start) / len(pages))
print(json.dumps({"results": [each | {"ms": statistics.median(each["passes"][1:])} for each in results]}))
