"""Decode and prompt speed against llama.cpp, and the memory of a loaded model."""

import sys

from common import HERE, THREADS, finish, paddle_quant, parser, rounded, row, run, smol, source_folder, target

arguments = parser(__doc__, peers=True)
arguments.add_argument("--sizes", nargs="+", default=["135M", "360M", "1.7B"])
options = arguments.parse_args()

bandwidth = run(sys.executable, HERE / "probe.py", "bandwidth")["mb_per_second"]
print(f"Memory reads at {bandwidth / 1e3:.1f} GB/s.")
row("Model", "Scheme", "MB", "In memory", "Decode", "llama.cpp", "Share of bandwidth", "Prompt", "llama.cpp")
for size in options.sizes:
    for scheme, kind, lead in (("w4a16", "Q4_0", 1.15), ("w8a8", "Q8_0", 1.1)):
        ours, peer = run(sys.executable, HERE / "probe.py", "decoder", rounded(smol(size), scheme, options.work)), {}
        if options.peer_python:
            peer = run(
                options.peer_python,
                HERE / "peers/llama_cpp_peer.py",
                source_folder(smol(size)),
                options.work / size,
                kind,
                THREADS,
            )
        row(
            size,
            scheme,
            ours["mb"],
            ours["memory_mb"],
            ours["decode"],
            peer.get("decode"),
            ours["decode"] * ours["mb"] / bandwidth,
            ours["prompt"],
            peer.get("prompt"),
        )
        target("MB in memory", ours["memory_mb"], "<=", 1.15 * ours["mb"] + 50)
        if (size, scheme) == ("360M", "w4a16"):
            report = paddle_quant(
                "eval", rounded(smol(size), scheme, options.work), "--eval-samples", 1, "--eval-seqlen", 64
            )
            target("decode over float PaddleNLP", report["speed"]["speedup"], ">=", 1.7)
        if peer:
            target(f"decode over {kind}", ours["decode"] / peer["decode"], ">=", lead)
            target(f"prompt over {kind}", ours["prompt"] / peer["prompt"], ">=", 1)
finish()
