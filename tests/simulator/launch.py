"""Runs COMMAND against simulated GPUs. docs/simulator.md says what they do and do not show."""

import argparse
import os
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

_BUILD = Path(__file__).resolve().parents[2] / "build/cuda"
CARDS = ["h100", "rtx4090", "v100", "p100"]
_MOST_GPUS = 16


@dataclass(frozen=True)
class Machine:
    cards: tuple[str, ...] = ("h100",)
    dry: bool = False
    # The newest CUDA that its driver supports.
    driver: str = "12.8"
    # What the host claims to have in a dry run; 0 for the truth.
    host_gib: int = 0

    @property
    def name(self) -> str:
        host = [str(self.host_gib)] if self.host_gib else []
        return "-".join([*self.cards, self.driver, *(["dry"] if self.dry else []), *host])

    def environment(self, folder: Path, counts: Path | None = None) -> dict[str, str]:
        """Variables to add. The processes that are given one `folder` share the cards."""
        for each in filter(None, (folder, counts)):
            each.mkdir(parents=True, exist_ok=True)
        cache = (_BUILD / "CMakeCache.txt").read_text()
        [wheel] = re.findall(r"^LibTorch_WHEEL:\w+=(.*)", cache, re.MULTILINE)
        libraries = ["libcuda.so.1", *(["libdry_host.so"] if self.dry else [])]
        major, minor = map(int, self.driver.split("."))
        # Ballast keeps its own variables from a command job, so these have another prefix.
        return {
            "SIMULATED_CARDS": ",".join(self.cards),
            "SIMULATED_DRIVER": str(1000 * major + 10 * minor),
            "SIMULATED_DRY": "1" if self.dry else "",
            "SIMULATED_HOST_BYTES": str(self.host_gib << 30),
            "SIMULATED_FOLDER": str(folder),
            "SIMULATED_COUNTS": str(counts or ""),
            "LD_PRELOAD": ":".join(str(_BUILD / "simulator" / name) for name in libraries),
            "PYTHONPATH": ":".join(filter(None, [wheel, os.environ.get("PYTHONPATH")])),
            "BALLAST_TRAINER": str(
                _dry_trainer(folder) if self.dry else _BUILD / "bin/ballast-trainer"
            ),
            # What was meant for a real machine's cards does not hold for these.
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(self.cards)))),
        }


def _dry_trainer(folder: Path) -> Path:
    """The trainer, beside a ballast-transformers whose proof runs but passes: it needs values."""
    (folder / "bin").mkdir(exist_ok=True)
    trainer, script = folder / "bin/ballast-trainer", folder / "bin/ballast-transformers"
    trainer.unlink(missing_ok=True)
    trainer.symlink_to(_BUILD / "bin/ballast-trainer")
    real = (_BUILD / "bin/ballast-transformers").read_text()
    dry = Path(__file__).with_name("dry_transformers.py")
    script.write_text(real.replace("-m ballast_transformers", shlex.quote(str(dry))))
    script.chmod(0o755)
    return trainer


def _cards(text: str) -> list[str]:
    if unknown := [name for name in text.split(",") if name not in CARDS]:
        raise argparse.ArgumentTypeError(f"'{unknown[0]}' is none of {', '.join(CARDS)}")
    return text.split(",")


def _version(text: str) -> str:
    if not re.fullmatch(r"\d\d\.\d", text):
        raise argparse.ArgumentTypeError("expected a version of CUDA, such as 12.2")
    return text


def main() -> None:
    parser = argparse.ArgumentParser("./dev simulate", description=__doc__)
    add = parser.add_argument
    add("--card", type=_cards, default=["h100"], help=f"{', '.join(CARDS)}; or several, in turn")
    add("--gpus", type=int, metavar="N", help="default: one of each --card")
    add("--dry", action="store_true", help="compute no values, and take none of the host's memory")
    add(
        "--host-memory", type=int, default=0, metavar="GIB", help="with --dry: what the host claims"
    )
    add("--driver", type=_version, default="12.8", metavar="CUDA", help="default: 12.8")
    add("--counts", type=Path, metavar="FOLDER", help="where each process writes what it queues")
    # `dev` gives this once it has built. Without it, the words are only checked.
    add("--state", type=Path, help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    options = parser.parse_args()
    gpus = len(options.card) if options.gpus is None else options.gpus
    if not len(options.card) <= gpus <= _MOST_GPUS:
        parser.error(f"--gpus must be from {len(options.card)} to {_MOST_GPUS}")
    if options.host_memory < 0 or (options.host_memory and not options.dry):
        parser.error("--host-memory must be above 0, and needs --dry")
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("a command is required")
    if not options.state:
        return
    if not shutil.which(command[0]):
        parser.error(f"there is no command {command[0]}")
    machine = Machine(
        tuple((options.card * gpus)[:gpus]), options.dry, options.driver, options.host_memory
    )
    folder = options.state / machine.name
    # A service that is already up in the usual home would have other cards, or none.
    environment = {"BALLAST_HOME": str(folder / "home")} | dict(os.environ)
    environment |= machine.environment(folder, options.counts and options.counts.resolve())
    os.execvpe(command[0], command, environment)


if __name__ == "__main__":
    main()
