"""Size, perplexity and KL of each scheme and algorithm on WikiText-2, and the time that quantizing takes."""

from common import HERE, THREADS, finish, paddle_quant, parser, quantize, row, run, smol, source_folder, target

INT8_MB, INT4_MB = {"135M": 150}, {"135M": 90}
# Each is about the size of llama.cpp's Q4_K_M.
BUDGET_MB = {"135M": 105, "360M": 265}
# The options, whether the row calibrates on WikiText-2, the limits on MB by model, and the limit on KL.
ROWS = {
    "w8a8-rtn": ("--scheme w8a8 --algorithm rtn", False, INT8_MB, 0.012),
    "w8a8": ("--scheme w8a8", True, INT8_MB, 0.008),
    "w8a8-static": ("--scheme w8a8 --static-activations", True, {}, None),
    "w8a16-rtn": ("--scheme w8a16 --algorithm rtn", False, {}, None),
    "w4a16-rtn": ("--scheme w4a16 --algorithm rtn", False, INT4_MB, 0.25),
    "w4a16-awq": ("--scheme w4a16 --algorithm awq", True, INT4_MB, 0.105),
    "w4a16-gptq": ("--scheme w4a16 --algorithm gptq", True, INT4_MB, 0.116),
    "w4a16": ("--scheme w4a16", True, INT4_MB, 0.075),
    "w4a16-no-calib": ("--scheme w4a16", False, INT4_MB, 0.11),
    "w4a16-budget": ("--scheme w4a16 --max-size {most_mb}MB", True, BUDGET_MB, None),
}

arguments = parser(__doc__, data=True, peers=True)
arguments.add_argument("--size", choices=BUDGET_MB, default="135M")
arguments.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
options = arguments.parse_args()
model, calib, test = smol(options.size), options.data / "wikitext2-valid.txt", options.data / "wikitext2-test.txt"

row("Row", "MB", "Perplexity", "Float", "KL", "Seconds", "Peak MB", "Decode over float PaddleNLP")
for name in options.rows:
    flags, calibrates, mb_limits, most_kl = ROWS[name]
    most_mb = mb_limits.get(options.size)
    flags = flags.format(most_mb=most_mb)
    folder = options.work / f"{options.size}-{name}"
    made = quantize(
        model, folder, *flags.split(), "--no-verify", *(["--calib", calib, "--calib-samples", 32] if calibrates else [])
    )
    report = paddle_quant("eval", folder, "--eval", test)
    mb, figures = report["size"]["bytes"] / 1e6, report["fidelity"]
    row(
        name,
        mb,
        figures["perplexity"],
        figures["float_perplexity"],
        figures["kl"],
        made["seconds"],
        made["peak_mb"],
        report["speed"]["speedup"],
    )
    for what, value, limit in (("MB", mb, most_mb), ("KL", figures["kl"], most_kl)):
        if limit:
            target(f"{name} {what}", value, "<=", limit)
    if options.peer_python and name == "w4a16":
        peer = run(
            options.peer_python,
            HERE / "peers/llm_compressor_peer.py",
            source_folder(model),
            calib,
            options.work / "llm-compressor",
            THREADS,
        )
        target("seconds, against llm-compressor's GPTQ", made["seconds"], "<=", peer["seconds"])
    if options.peer_python and name == "w4a16-budget":
        peer = run(
            options.peer_python,
            HERE / "peers/llama_cpp_peer.py",
            source_folder(model),
            options.work / options.size,
            "Q4_K_M",
            THREADS,
            test,
        )
        target(f"perplexity, against Q4_K_M at {peer['mb']:.1f} MB", figures["perplexity"], "<", peer["perplexity"])
finish()
