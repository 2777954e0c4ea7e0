"""The built-in calibration text against text that the model writes itself, for w4a16 on SmolLM2-135M."""

import json

import numpy as np
import paddle
from common import finish, parser, quantize, rounded, row, smol, target
from paddlenlp.transformers import AutoModelForCausalLM

options = parser(__doc__, data=True).parse_args()
generated = options.work / "generated.jsonl"

writer = AutoModelForCausalLM.from_pretrained(str(rounded(smol("135M"), "w8a8", options.work)))
starts = paddle.to_tensor(np.random.default_rng(0).integers(200, 20_000, (32, 1)))
paddle.seed(0)
sampling = {"decode_strategy": "sampling", "top_k": 0, "temperature": 0.9, "eos_token_id": -1, "trunc_input": False}
ids, _ = writer.generate(starts, max_new_tokens=255, **sampling)
generated.write_text("".join(json.dumps({"input_ids": each}) + "\n" for each in ids.tolist()))

row("Calibration", "Tokens", "KL")
kl = {}
for name, calib in (("built-in", []), ("generated", ["--calib", generated])):
    report = quantize(
        smol("135M"),
        options.work / f"135M-{name}",
        "--scheme",
        "w4a16",
        *calib,
        "--eval",
        options.data / "wikitext2-test.txt",
    )
    kl[name] = report["fidelity"]["kl"]
    row(name, report["calibration"]["tokens"], kl[name])
target("built-in KL, against generated", kl["built-in"], "<=", kl["generated"])
finish()
