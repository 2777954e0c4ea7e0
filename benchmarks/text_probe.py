"""One measurement for text_models.py, printed as JSON. Taskflow's downloads and its usage report are switched off."""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import paddle
from common import THREADS
from paddlenlp import Taskflow
from paddlenlp.taskflow import task
from paddlenlp.transformers import UIE, ErnieConfig, ErnieTokenizer

SCHEMA = ["时间", "人物", "地点"]
TEXTS = [
    "周三上午，市图书馆新馆正式向读者开放，馆长在开馆仪式上介绍了三层阅览区的布局。",
    "昨晚的比赛中，主队在最后两分钟连得七分，以九十八比九十六险胜来访的对手。",
    "气象台预计，本周末沿海地区将有一次明显的降雨过程，部分山区可能出现大到暴雨，请市民注意出行安全。",
    "这家工厂去年搬到了江北的新园区。",
]
PAGE = ("".join(TEXTS) * 4)[:500]  # which leaves no padding to skip
UIE_BASE = {"vocab_size": 40000, "max_position_embeddings": 2048, "type_vocab_size": 4, "use_task_id": True}


def make_uie(folder: Path) -> None:
    """With uie-base's sizes and random weights. Its heads are lowered, so that it finds few spans, as a real one."""
    paddle.seed(0)
    model = UIE(ErnieConfig(**UIE_BASE))
    for head in (model.linear_start, model.linear_end):
        head.bias.set_value(paddle.full([1], -4.0))
    model.save_pretrained(str(folder))
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]", *sorted(set("".join(SCHEMA + TEXTS)))]
    vocabulary = folder / "vocab.txt"
    vocabulary.write_text("\n".join(tokens), "utf-8")
    ErnieTokenizer(str(vocabulary), model_max_length=512).save_pretrained(str(folder))


def taskflow(texts: list[str], folder: Path) -> float:
    task.download_check = lambda name: None
    task.download_file = lambda *arguments: None
    extract = Taskflow("information_extraction", schema=SCHEMA, task_path=str(folder), num_threads=THREADS)
    extract(texts[:1])
    start = time.perf_counter()
    extract(texts)
    return time.perf_counter() - start


MEASUREMENTS = {"make_uie": make_uie, "sentences": partial(taskflow, TEXTS), "page": partial(taskflow, [PAGE])}


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("measurement", choices=MEASUREMENTS)
    arguments.add_argument("folder", type=Path)
    options = arguments.parse_args()
    print(json.dumps({"seconds": MEASUREMENTS[options.measurement](options.folder)}))


if __name__ == "__main__":
    main()
