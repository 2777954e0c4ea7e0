"""The int8 KV cache: its bytes, its cost in KL, and its speed at 4,096 tokens of context."""

import sys

from common import HERE, finish, paddle_quant, parser, rounded, row, run, smol, target

arguments = parser(__doc__, data=True)
arguments.add_argument("--sizes", nargs="+", default=["135M", "360M", "1.7B"])
arguments.add_argument("--windows", type=int, default=16, help="of 512 tokens, to measure KL on")
options = arguments.parse_args()

row("Model", "Bytes a token, float32", "int8", "Decode at 4,096, float32", "int8", "KL of kvint8 alone")
for size in options.sizes:
    exact, small = (
        run(sys.executable, HERE / "probe.py", "context", rounded(smol(size), scheme, options.work))
        for scheme in ("w4a16", "w4a16+kvint8")
    )
    kl = paddle_quant(
        "eval",
        rounded(smol(size), "kvint8", options.work),
        "--eval",
        options.data / "wikitext2-test.txt",
        "--eval-samples",
        options.windows,
    )["fidelity"]["kl"]
    row(size, int(exact["bytes_per_token"]), int(small["bytes_per_token"]), exact["decode"], small["decode"], kl)
    target("share of the bytes", small["bytes_per_token"] / exact["bytes_per_token"], "<=", 0.28)
    target("speed over the float cache", small["decode"] / exact["decode"], ">=", 1)
    target("KL", kl, "<=", 0.002)
finish()
