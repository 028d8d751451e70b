"""Recovery: what do a kill, a checkpoint and snapshots cost, against PyTorch's own tools?

The peer is torchrun, FSDP2, transformers and torch.distributed.checkpoint. The plain one starts
each rank as a new Python; the tuned one forks them from a launcher that has imported everything.
A machine's speed drifts, so the sides take short turns in a rotating order, ratios are taken
within a round, and a disturbance is measured against the undisturbed steps right beside it.

kills: A turn is one period of a run that is killed every period. After a few steps one rank gets
SIGKILL, at a seeded moment that is the same for every side. The turn's undisturbed step is the
mean of those before the kill and those from the fourth after it, less any time spent saving. The
time lost is the period's length less its net steps at that pace, which gives the steps finished
over those of an undisturbed run. Ballast's snapshots cannot be told apart from its steps, so their
cost is measured separately and taken off. The peer saves in the foreground, as no core is spare,
without fsync, and at the interval that suits its measured step, save and restart best.

checkpoint: A turn is one checkpoint. Its cost is the time by which the steps that overlap it
exceed the median of their undisturbed neighbours. The plain peer is `async_save` as it comes. The
tuned one copies in the background into buffers that it keeps, and reuses its plan. No side's first
checkpoint is counted, since it or its neighbours pay for readying the buffers.

snapshots: Pairs of short jobs, one with snapshots and one without, in alternating order.

The other parts run on machines that share no folder, which needs root.

nodes: One of a job's two nodes is killed and its disk wiped, with SeaweedFS as the storage. The
time runs to the end of the next step, whole. The peers have shared storage, and lose only a rank,
on a machine that is still there, which is the best that they could do.

copies: Pairs of jobs on two nodes, with and without copies of snapshots. The agents' share of the
processor's time says the same with less noise.

bucket: A `large` checkpoint goes from a node to SeaweedFS on loopback, and rclone, as it comes,
uploads the same files. Only commits after the first count towards the time blocked.

memory: A file of 10 GB goes from an agent through the server to SeaweedFS, and back.
"""

import argparse
import math
import os
import random
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import mean, median, quantiles

from bench import _apart
from bench._machines import Machines
from bench._service import Service, until
from bench._sides import Job, Peer, Run, Setting, Step
from bench._tables import machine, rotated, say
from bench._workloads import Workload, add_text_option, at_least, repeat_text, workload_named

_APART = ["nodes", "copies", "bucket", "memory"]
_PARTS = ["kills", "checkpoint", "snapshots", *_APART]
_PEERS = ["plain", "tuned"]
_SIDES = ["Ballast", *_PEERS]
# Undisturbed steps to measure on each side of a disturbance.
_NEIGHBOURS = 2
# Steps after a restart that may still be paying for it.
_SETTLING = 3


@dataclass(frozen=True)
class Kill:
    # To the next finished step, less one step.
    recovery_seconds: float
    step_seconds: float
    steps_redone: int
    # Net steps in the period, over those of an undisturbed run.
    progress: float


@dataclass(frozen=True)
class Save:
    blocked_seconds: float
    total_seconds: float


@dataclass(frozen=True)
class Row:
    figure: str
    ballast: str
    plain: str
    tuned: str
    ratio: str
    target: str
    met: str


def _pace(steps: Sequence[Step]) -> float:
    """Seconds a step, had nothing been saved."""
    return mean(step.seconds - step.blocked for step in steps)


def _kill(run: Run, pid: int, attempt: int, wait: float) -> float:
    """Returns when it struck, once `wait` has passed and a later attempt has finished a step."""
    struck = time.time()
    os.kill(pid, signal.SIGKILL)
    time.sleep(wait)
    until(lambda: run.steps()[-1].attempt > attempt, "a step after the kill", 0.5)
    return struck


def _measure_kill(run: Run, rank: int, phase: float, period: float) -> Kill:
    """`phase` is how far from one save to the next the kill falls, from 0 to 1."""
    lead = run.wait_for_steps(run.warm_up + _NEIGHBOURS)[run.warm_up :]
    pid, attempt = run.pids()[rank], lead[-1].attempt
    cycle = run.save_interval * _pace(lead) + run.save_seconds
    steps_to_save = -lead[-1].number % run.save_interval
    moment = lead[-1].end + steps_to_save * _pace(lead) + phase * cycle
    time.sleep((moment - time.time()) % cycle)
    struck = _kill(run, pid, attempt, period)

    steps = run.steps()
    start = [step for step in steps if step.attempt == attempt][-1]
    after = [step for step in steps if step.attempt > attempt]
    end = next((s for s in reversed(after) if s.end <= start.end + period), after[0])
    pace = _pace(lead + after[_SETTLING:])
    lost = end.end - start.end - (end.number - start.number) * pace
    return Kill(
        recovery_seconds=after[0].end - struck - pace,
        step_seconds=pace,
        steps_redone=max(run.last_step_of(attempt) - run.restored_step(), 0),
        progress=max(1 - lost / period, 0),
    )


def _choose_save_interval(peer: Peer, period: float) -> None:
    """Tries a peer that saves every step, and leaves it saving as often as is best for it."""
    steps = peer.wait_for_steps(4)[2:]  # The first save makes the plan that the others reuse.
    pace, save = _pace(steps), min(step.blocked for step in steps)

    def restart() -> float:
        attempt = peer.steps()[-1].attempt
        struck = _kill(peer, peer.pids()[0], attempt, 0)
        return next(step.end for step in peer.steps() if step.attempt > attempt) - struck - pace

    training = max(period - restart(), pace)
    # A kill undoes half of an interval on average.
    best = max(range(1, 100), key=lambda n: training * n / (n * pace + save) - n / 2)
    peer.save_seconds = save
    if best != peer.save_interval:
        peer.save_every(best)
        restart()
    say(f"  a step takes {pace:.2f} s and a save {save:.2f} s, so it saves every {best}")


def _measure_kills(
    service: Service, workload: Workload, count: int, period: float, seed: int, engine: str
) -> dict[str, list[Kill]]:
    rng = random.Random(seed)
    # One from each equal part of the cycle, so that a few kills cover it evenly.
    phases = [(part + rng.random()) / count for part in rng.sample(range(count), count)]
    kills: dict[str, list[Kill]] = {side: [] for side in _SIDES}
    with ExitStack() as stack:
        peers = {}
        for name in _PEERS:
            say(f"Starting the {name} peer")
            peers[name] = Peer(service.folder / name, workload, Setting(name), kills=count + 2)
            peers[name].save_every(1)
            with stack.enter_context(peers[name]).turn() as peer:
                _choose_save_interval(peer, period)
        for number, phase in enumerate(phases):
            rank = rng.randrange(workload.ranks)
            for side in rotated(_SIDES, number):
                changes = {"training.engine": engine}
                with (
                    peers[side].turn() if side in peers else Job(service, workload, changes) as run
                ):
                    kill = _measure_kill(run, rank, phase, period)
                kills[side].append(kill)
                say(
                    f"Kill {number + 1} of {count}, {side}: back in {kill.recovery_seconds:.2f} s, "
                    f"{kill.steps_redone} redone, {kill.progress:.0%} of the steps"
                )
    return kills


def _wait_for_checkpoint(run: Run, step: int) -> float:
    """Returns when it was complete."""
    return until(lambda: run.written_at(step), f"the checkpoint of step {step}", 2)


def _checkpoint_cost(run: Run, step: int, written: float, next_save: float = math.inf) -> float:
    after = run.wait_for_steps(_NEIGHBOURS, since=written)[:_NEIGHBOURS]
    if after[0].number > next_save:
        raise SystemExit("A checkpoint lasted until the next one. Raise --save-after.")
    steps = run.steps()
    neighbours = [s for s in steps if step - _NEIGHBOURS < s.number <= step]
    neighbours += [s for s in after if s.number <= next_save]
    usual = median(s.seconds for s in neighbours)
    return sum(s.seconds - usual for s in steps if step < s.number < after[0].number)


def _measure_ballast_save(service: Service, workload: Workload, every: int) -> Save:
    with Job(service, workload, {"checkpoint.every_steps": every}) as job:
        _wait_for_checkpoint(job, every)
        before, step = job.stalled_seconds(), 2 * every
        job.wait_for_steps(step)
        written = _wait_for_checkpoint(job, step)
        blocked = job.stalled_seconds() - before
        return Save(blocked, _checkpoint_cost(job, step, written, next_save=step + every))


def _measure_peer_save(peer: Peer, method: str) -> Save:
    last = peer.wait_for_steps(1)[-1]
    # Late in a step, one rank might pass its end before the request is there.
    step = last.number + (1 if time.time() < last.end + last.seconds / 2 else 2)
    peer.request_async_save(step, method)
    cost = _checkpoint_cost(peer, step, _wait_for_checkpoint(peer, step))
    return Save(next(s.blocked for s in peer.steps() if s.number == step + 1), cost)


def _measure_saves(
    service: Service, workload: Workload, count: int, save_after: int
) -> dict[str, list[Save]]:
    saves: dict[str, list[Save]] = {side: [] for side in _SIDES}

    def record(side: str, save: Save) -> None:
        saves[side].append(save)
        say(
            f"Checkpoint {len(saves[side])} of {count}, {side}: blocks "
            f"{save.blocked_seconds:.3f} s, costs {save.total_seconds:.2f} s"
        )

    say("Starting the peer on the large model")
    peer = Peer(service.folder / "large", workload, Setting("tuned"))
    peer.request_async_save(1, "tuned")  # Not counted: it makes the buffers and the plan.
    with peer:
        with peer.turn():
            _wait_for_checkpoint(peer, 1)
        for number in range(count):
            record("Ballast", _measure_ballast_save(service, workload, save_after))
            with peer.turn():
                for method in rotated(_PEERS, number):
                    record(method, _measure_peer_save(peer, method))
    return saves


def _measure_snapshots(service: Service, workload: Workload, pairs: int, steps: int) -> list[float]:
    """For each pair, the share of the throughput that snapshots took."""
    costs = []
    for number in range(pairs):
        pace = {}
        for snapshots in (True, False) if number % 2 else (False, True):
            changes = {"training.steps": Job.warm_up + steps, "checkpoint.snapshots": snapshots}
            with Job(service, workload, changes) as job:
                pace[snapshots] = _pace(job.finish()[Job.warm_up :])
        costs.append(1 - pace[False] / pace[True])
        say(f"Pair {number + 1} of {pairs}: snapshots cost {costs[-1]:.1%}")
    return costs


def _verdict(met: bool) -> str:
    return "yes" if met else "NO"


def _compared(figure: str, seconds: dict[str, list[float]], *factors: int) -> Row:
    """Ballast is to take at most one part in `factors` of each peer's time."""
    ratios = [
        median(
            ours / theirs if theirs > 0 else math.inf
            for ours, theirs in zip(seconds["Ballast"], seconds[peer], strict=True)
        )
        for peer in _PEERS
    ]
    ballast, plain, tuned = (f"{median(seconds[side]):.3f} s" for side in _SIDES)
    ratio = ", ".join(f"{r:.3f}" for r in ratios)
    target = "<= " + ", ".join(f"1/{factor}" for factor in factors)
    met = ", ".join(_verdict(r * factor <= 1) for r, factor in zip(ratios, factors, strict=True))
    return Row(figure, ballast, plain, tuned, ratio, target, met)


def _kill_rows(kills: dict[str, list[Kill]], period: float, costs: list[float]) -> list[Row]:
    recovery = {side: [kill.recovery_seconds for kill in kills[side]] for side in _SIDES}
    rows = [_compared("Kill to next finished step, less one step", recovery, 25, 3)]

    redone = [[kill.steps_redone for kill in kills[side]] for side in _SIDES]
    ballast, plain, tuned = (f"{mean(counts):.1f} ({max(counts)})" for counts in redone)
    figure = "Steps redone per kill, mean (most)"
    rows.append(Row(figure, ballast, plain, tuned, "", "<= 1", _verdict(max(redone[0]) <= 1)))

    ours, *theirs = (mean(kill.progress for kill in kills[side]) for side in _SIDES)
    figure = f"Steps finished with a kill every {period:g} s"
    if costs:
        ours *= 1 - max(median(costs), 0)
    else:
        figure += ", snapshots' cost aside"
    plain, tuned = (f"{share:.1%}" for share in theirs)
    ratio = ", ".join(f"{ours / share if share else math.inf:.2f}" for share in theirs)
    rows.append(Row(figure, f"{ours:.1%}", plain, tuned, ratio, ">= 90%", _verdict(ours >= 0.9)))
    return rows


def _save_rows(saves: dict[str, list[Save]]) -> list[Row]:
    blocked = {side: [save.blocked_seconds for save in saves[side]] for side in _SIDES}
    total = {side: [save.total_seconds for save in saves[side]] for side in _SIDES}
    return [
        _compared("A large checkpoint blocks training", blocked, 10, 10),
        _compared("A large checkpoint costs in all", total, 3, 3),
    ]


def _cost_row(what: str, costs: list[float], most: float) -> Row:
    figure = f"Throughput cost of {what}"
    if len(costs) > 1:
        low, _, high = quantiles(costs, method="inclusive")
        figure += f" (quartiles {low:.1%}, {high:.1%})"
    cost = median(costs)
    return Row(figure, f"{cost:.1%}", "", "", "", f"<= {most:.0%}", _verdict(cost <= most))


def _loss_rows(where: str, losses: list[_apart.Loss], kills: dict[str, list[Kill]]) -> list[Row]:
    ours = median(loss.seconds for loss in losses)
    theirs = [median(k.recovery_seconds + k.step_seconds for k in kills[peer]) for peer in _PEERS]
    ballast, plain, tuned = (f"{seconds:.2f} s" for seconds in (ours, *theirs))
    ratio = ", ".join(f"{ours / seconds:.2f}" for seconds in theirs)
    figure = f"A node's death to the next finished step, {where}"
    rows = [Row(figure, ballast, plain, tuned, ratio, "< 2 s", _verdict(ours < 2))]
    redone = [[loss.steps_redone for loss in losses]]
    redone += [[kill.steps_redone for kill in kills[peer]] for peer in _PEERS]
    ballast, plain, tuned = (f"{mean(counts):.1f} ({max(counts)})" for counts in redone)
    met = _verdict(max(redone[0]) <= 1)
    return [*rows, Row("  Steps redone, mean (most)", ballast, plain, tuned, "", "<= 1", met)]


def _upload_rows(uploads: list[_apart.Upload], to_folder: list[Save]) -> list[Row]:
    ours, theirs = (median(each.blocked_seconds for each in side) for side in (uploads, to_folder))
    blocked = f"{1000 * ours:.1f} ms; to a folder, {1000 * theirs:.1f} ms"
    speed = f"{median(each.bytes_per_second for each in uploads) / 1e6:.0f} MB/s"
    ratio = median(each.bytes_per_second / each.rclone_bytes_per_second for each in uploads)
    met = _verdict(ours <= theirs)
    figure = "Its upload, and that over rclone's"
    return [
        Row("A large checkpoint to S3 blocks", blocked, "", "", "", "no longer", met),
        Row(figure, speed, "", "", f"{ratio:.2f}", ">= 0.7", _verdict(ratio >= 0.7)),
    ]


def _apart_rows(
    arguments: argparse.Namespace,
    service: Service,
    small: Workload,
    large: Workload,
    kills: dict[str, list[Kill]],
) -> list[Row]:
    parts, rows = arguments.part, []
    (service.folder / "machines").mkdir()
    with Machines(service.folder / "machines") as machines:
        if "nodes" in parts:
            for where, spare in ("on a spare", True), ("on one rank", False):
                losses = _apart.lose_nodes(machines, small, arguments.kills, spare=spare)
                rows += _loss_rows(where, losses, kills)
        if "copies" in parts:
            costs, share = _apart.measure_copies(
                machines, small, arguments.pairs, arguments.pair_steps
            )
            rows.append(_cost_row("copies", costs, 0.03))
            rows.append(_cost_row("copies, by processor time", [share], 0.03))
        if "bucket" in parts:
            uploads, to_folder = [], []
            for number in range(arguments.checkpoints):
                uploads.append(_apart.measure_upload(machines, large, arguments.save_after, number))
                to_folder.append(_measure_ballast_save(service, large, arguments.save_after))
            rows += _upload_rows(uploads, to_folder)
        if "memory" in parts:
            for name, grown in _apart.pass_through(machines, 10**10).items():
                figure = f"The {name}'s memory grows, as 10 GB pass"
                met = _verdict(grown < 200e6)
                rows.append(Row(figure, f"{grown / 1e6:.0f} MB", "", "", "", "< 200 MB", met))
    return rows


def _print_table(rows: list[Row]) -> None:
    heading = Row("Figure", "Ballast", "Plain", "Tuned", "Over plain, tuned", "Target", "Met")
    lines = [astuple(row) for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(machine())
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--part", choices=_PARTS, action="append", help="default: all")
    add_text_option(parser)
    parser.add_argument("--seed", type=int, default=0, help="for the kills' moments and ranks")
    engines = ["native", "transformers"]
    parser.add_argument("--engine", choices=engines, default="native", help="for the kills")
    for flag, default, least, meaning in [
        ("--kills", 4, 1, "kills of each side"),
        ("--period", 15, 1, "seconds from kill to kill"),
        ("--checkpoints", 2, 1, "large checkpoints of each side"),
        ("--save-after", 4, _NEIGHBOURS + 1, "steps between Ballast's large checkpoints"),
        ("--pairs", 6, 1, "pairs of jobs with and without snapshots"),
        ("--pair-steps", 6, 1, "measured steps in each of those jobs"),
    ]:
        meaning += f" (default: {default})"
        parser.add_argument(flag, type=at_least(least), default=default, metavar="N", help=meaning)
    return parser.parse_args()


def main() -> None:
    arguments = _parse_arguments()
    parts = arguments.part = arguments.part or _PARTS
    # Unwinding is what ends the frozen peers and deletes the checkpoints.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows: list[Row] = []
    costs: list[float] = []
    kills: dict[str, list[Kill]] = {}
    with tempfile.TemporaryDirectory() as folder, Service(Path(folder)) as service:
        text = repeat_text(arguments.text, service.folder / "train.txt")
        small, large = workload_named("small", text), workload_named("large", text)
        if "snapshots" in parts:
            costs = _measure_snapshots(service, small, arguments.pairs, arguments.pair_steps)
        if "kills" in parts or "nodes" in parts:
            period = arguments.period
            kills = _measure_kills(
                service, small, arguments.kills, period, arguments.seed, arguments.engine
            )
            rows += _kill_rows(kills, period, costs)
        if "checkpoint" in parts:
            saves = _measure_saves(service, large, arguments.checkpoints, arguments.save_after)
            rows += _save_rows(saves)
        if set(parts) & set(_APART):
            rows += _apart_rows(arguments, service, small, large, kills)
    if costs:
        rows.append(_cost_row("snapshots", costs, 0.02))
    _print_table(rows)


if __name__ == "__main__":
    main()
