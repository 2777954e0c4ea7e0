"""The kernels as Zig's Clang builds them, which is how Windows gets them, against the installed ones."""

import shutil
import statistics
import sys
from pathlib import Path

from common import DISTILBERT, HERE, Figures, finish, parser, probe, rounded, run, smol, target

from paddle_quant_plugin.kernels import build

ROUNDS = 5
LEAST_SHARE = 0.9


def built_by_zig(work: Path) -> Path:
    """Returns a folder for PYTHONPATH, with a copy of the package."""
    package = build.SOURCES.parents[1]
    copy = shutil.copytree(package, work / "zig" / package.name, dirs_exist_ok=True)
    (library,) = set(copy.glob("kernels/_library.*")) - {copy / "kernels" / build.RECORD_NAME}
    record = build.build(library, build.ZIG)
    if record.failure or record.left_out:
        sys.exit(f"Zig did not build all the kernels: {record}")
    return copy.parent


def alternating(zig: Path, *arguments: object) -> list[tuple[Figures, Figures]]:
    """Each round has the installed kernels' figures, and then Zig's."""
    with_zig = ("env", f"PYTHONPATH={zig}", sys.executable, HERE / "probe.py", *arguments)
    return [(probe(*arguments), run(*with_zig).report) for _ in range(ROUNDS)]


def main() -> None:
    options = parser(__doc__, data=True).parse_args()
    zig = built_by_zig(options.work)

    for scheme in ("w4a16", "w8a8", "w8a16"):
        rounds = alternating(zig, "decoder", rounded(smol("135M"), scheme, options.work))
        for rate in ("decode", "prompt"):
            share = statistics.median(zigs[rate] / installed[rate] for installed, zigs in rounds)
            target(f"135M in {scheme}, {rate}", share, ">=", LEAST_SHARE)

    classifier = rounded(DISTILBERT, "w8a8", options.work)
    rounds = alternating(zig, "encoder", classifier, options.data / "sst2-dev.tsv", 1)
    share = statistics.median(installed["ms"] / zigs["ms"] for installed, zigs in rounds)
    target("DistilBERT in w8a8", share, ">=", LEAST_SHARE)
    finish()


if __name__ == "__main__":
    main()
