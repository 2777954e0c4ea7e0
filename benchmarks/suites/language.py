"""Language models: speed and fidelity against llama.cpp, sampling, chat and the KV cache."""

import random
from functools import partial
from pathlib import Path

from ..data import fetch_model
from ..processes import BenchmarkError, Worker
from ..run import FLOAT, Figures, Result, Rows, Run, speed_rows, time_row
from ..timer import Job, Timed, Timing

PEERS = {"llama.cpp": "gguf_models.LlamaCpp", "ik_llama.cpp": "ik_llama.IkLlamaCpp"}
PEER_FORMATS = {"w4a16": "Q4_0", "w8a8": "Q8_0"}
ORDINARY_IDS = range(1000, 49_000)
PROMPT_TOKENS = 512
DECODED_TOKENS = 128
CONTEXT_TOKENS = 4096
TURN_TOKENS = 64
LOOKUP_TOKENS = 3  # Prompt lookup drafts only after a run of this many tokens has occurred twice.
NEVER_REPEAT = {"repetition_penalty": 1000.0}
SAMPLING = {"decode_strategy": "sampling", "temperature": 0.7, "top_p": 0.9, "top_k": 0}
FIDELITY_OPTIONS = (
    "w8a16 --algorithm rtn",
    "w8a8",
    "w8a8 --static-activations",
    "w8a8 --static-activations --rotate",
    "w4a16",
    "w4a16 --rotate",
    "w4a16 --algorithm awq",
    "w4a16 --algorithm rtn",
    "w4a16 --max-size 105MB",
)


def smol(size: str) -> Path:
    return fetch_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def fresh_prompt(length: int) -> list[int]:
    """Returns ids of which none repeats. No prefix cache holds them."""
    return random.sample(ORDINARY_IDS, length)


def generate(model: Worker, prompts: list[list[int]], count: int, **options: object) -> Timed:
    """Times generation that prompt lookup cannot speed up, and checks that on the tokens that were written."""
    timed = model.call("generate", prompts, count, NEVER_REPEAT | options)
    for prompt, written in zip(prompts, timed.output, strict=True):
        text = prompt + written
        runs = list(zip(*(text[start:] for start in range(LOOKUP_TOKENS)), strict=False))
        if len(written) != count or len(set(runs)) != len(runs):
            raise BenchmarkError("the timed text ended early or repeated itself")
    return timed


def generate_fresh(model: Worker, length: int, count: int, batch: int = 1, **options: object) -> Timed:
    return generate(model, [fresh_prompt(length) for _ in range(batch)], count, **options)


def continue_kept(model: Worker, kept: int, added: int, count: int) -> Timed:
    """Times a prompt whose first `kept` tokens the model has just read, as it has in a chat's later turn."""
    prompt = fresh_prompt(kept + added)
    generate(model, [prompt[:kept]], 1)
    return generate(model, [prompt], count)


def load(run: Run, result: Result) -> Worker:
    return run.start(run.product, "paddlenlp_models.Decoder", result.folder)


def start_converter(run: Run, size: str) -> Worker:
    return run.start(run.peers, "gguf_models.Converter", smol(size), run.scratch)


def time_against_peers(run: Run, ours: dict[str, Worker], peers: dict[str, Worker], length: int, count: int) -> Rows:
    """Reads `length` tokens and writes `count`. Each peer gets the faster of its two attention kernels."""
    jobs: dict[str, Job] = {}
    for name, model in ours.items():
        jobs[name] = partial(generate_fresh, model, length, count)
    steps = [fresh_prompt(length), *([token] for token in fresh_prompt(count - 1))]
    for name, peer in peers.items():
        jobs[name] = partial(peer.call, "evaluate", steps, False)
        jobs[f"{name} flash"] = partial(peer.call, "evaluate", steps, True)

    timings = run.time(jobs, rounds=5)
    for name in peers:
        flash = timings.pop(f"{name} flash")
        timings[name] = min(timings[name], flash, key=lambda timing: timing.median)
    rows = speed_rows(timings, next(iter(timings)))
    for row in rows.values():
        row["rate"] = (length + count - 1) / row.pop("seconds")
    return rows


def compare_speeds(run: Run, results: dict[str, Result], size: str, peer_format: str) -> Rows:
    """Measures decoding and prompts. The leads are those of the first result."""
    converter = start_converter(run, size)
    file = converter.call("quantize", peer_format).output
    converter.close()
    ours = {name: load(run, result) for name, result in results.items()}
    peers = {f"{name} {peer_format}": run.start(run.peers, contender, file) for name, contender in PEERS.items()}

    rows = time_against_peers(run, ours, peers, 1, run.choose(DECODED_TOKENS, 8))
    prompt_rows = time_against_peers(run, ours, peers, run.choose(PROMPT_TOKENS, 8), 1)
    for name, worker in (ours | peers).items():
        rows[name] |= {f"prompt_{key}": value for key, value in prompt_rows[name].items()}
        rows[name]["mb"] = results[name].mb if name in results else file.stat().st_size / 1e6
        worker.close()
    return rows


def quantize_and_score(run: Run, options: str, calibrates: bool = True) -> Result:
    flags = ["--scheme", *options.split()]
    flags += ["--eval", run.write("text.txt", run.data.text()), "--eval-samples", run.choose(16, 1)]
    if run.is_quick:
        flags += ["--algorithm", "rtn"]
    if calibrates:
        flags += ["--calib", run.data.calibration_text(), "--calib-samples", run.choose(32, 1)]
    return run.quantize(smol("135M"), *flags)


def fidelity_of(result: Result) -> Figures:
    scores = result.report["fidelity"]
    return {"mb": result.mb, "perplexity": scores["perplexity"], "kl": scores["kl"]}


def start_scoring(run: Run, ours: Result) -> tuple[Worker, float]:
    """Returns what scores GGUF files against transformers, and float's perplexity, on which our report must agree."""
    converter = start_converter(run, "135M")
    calibration = run.data.calibration_text().read_text("utf-8")
    converter.call("calibrate", calibration, run.choose(32, 1))
    perplexity = converter.call("score_float", run.data.text(), run.choose(16, 1)).output
    if abs(perplexity / ours.report["fidelity"]["float_perplexity"] - 1) > 1e-3:
        raise BenchmarkError("float's perplexity differs from that of transformers, so the two read different tokens")
    return converter, perplexity


def reference_rows(run: Run, ours: Result, formats: list[str]) -> Rows:
    converter, perplexity = start_scoring(run, ours)
    rows = {FLOAT: {"mb": ours.float_mb, "perplexity": perplexity}}
    for name in formats:
        rows[f"llama.cpp {name}"] = converter.call("score", converter.call("quantize", name).output).output
    converter.close()
    return rows


def decoding(run: Run) -> Rows:
    result = quantize_and_score(run, "w4a16")
    references = reference_rows(run, result, ["Q4_0"])
    rows = compare_speeds(run, {"w4a16": result}, "135M", "Q4_0")
    rows["w4a16"] |= fidelity_of(result)
    rows["llama.cpp Q4_0"] |= references["llama.cpp Q4_0"]
    return {FLOAT: references[FLOAT]} | rows


def language_speed(run: Run) -> Rows:
    rows = {}
    for size in run.choose(["135M", "360M", "1.7B"], ["135M"]):
        for scheme, peer_format in PEER_FORMATS.items():
            results = {scheme: run.round_to_nearest(smol(size), scheme)}
            if (size, scheme) == ("135M", "w4a16"):
                results[f"{scheme} --rotate"] = run.round_to_nearest(smol(size), scheme, "--rotate")
            compared = compare_speeds(run, results, size, peer_format)
            rows |= {f"{size}, {name}": row for name, row in compared.items()}
    return rows


def fidelity(run: Run) -> Rows:
    results = {options: quantize_and_score(run, options) for options in run.choose(FIDELITY_OPTIONS, ())}
    built_in = quantize_and_score(run, "w4a16", calibrates=False)
    results["w4a16, on the built-in text"] = built_in
    references = reference_rows(run, built_in, ["Q4_0", "Q4_K_M"])
    rows = {name: fidelity_of(result) | {"quantizing_seconds": result.seconds} for name, result in results.items()}
    return {FLOAT: references[FLOAT]} | rows | references


def speedup_rows(timings: dict[str, Timing]) -> Rows:
    """Returns each job's time, and its speed as a multiple of the first job's."""
    baseline = next(iter(timings.values()))
    return {name: time_row(timing) | {"speedup": timing.speedup_over(baseline)} for name, timing in timings.items()}


def generation(run: Run) -> Rows:
    model = load(run, run.round_to_nearest(smol("135M"), "w4a16"))
    count = run.choose(DECODED_TOKENS, 8)
    history = run.choose(PROMPT_TOKENS, 32)
    rows = {}
    for batch in (1, 8):
        greedy = partial(generate_fresh, model, 1, count, batch)
        sampling = partial(greedy, **SAMPLING)
        rows |= speedup_rows(run.time({f"Greedy, batch {batch}": greedy, f"Sampling, batch {batch}": sampling}))
    turns = {
        "First token, without the prefix cache": partial(generate_fresh, model, history + TURN_TOKENS, 1),
        "First token, with it": partial(continue_kept, model, history, TURN_TOKENS, 1),
    }
    return rows | speedup_rows(run.time(turns))


def kv_cache(run: Run) -> Rows:
    schemes = ("w4a16", "w4a16+kvint8")
    models = {scheme: load(run, run.round_to_nearest(smol("135M"), scheme)) for scheme in schemes}
    context = run.choose(CONTEXT_TOKENS, 64)
    count = run.choose(DECODED_TOKENS, 8)
    jobs = {scheme: partial(continue_kept, model, context, 1, count) for scheme, model in models.items()}
    rows = speedup_rows(run.time(jobs, rounds=5))
    for scheme, row in rows.items():
        row["rate"] = count / row.pop("seconds")
        row["peak_mb"] = models[scheme].peak_mb()
    cache_alone = quantize_and_score(run, "kvint8", calibrates=False)
    rows["kvint8, with float weights"] = {"kl": cache_alone.report["fidelity"]["kl"]}
    return rows
