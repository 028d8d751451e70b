#include "worker/agent/command/command_group.h"

#include <sys/wait.h>

#include <algorithm>

#include "common/base/units.h"
#include "common/ipc/process.h"
#include "worker/agent/link/network.h"
#include "worker/agent/watch/watchdog.h"

namespace ballast {
namespace {

using v1::KeeperCommand;

// A keeper that has not ended its rank by then is killed, and the agent does that instead.
constexpr absl::Duration kKeeperDeadline = absl::Seconds(10);

}  // namespace

CommandGroup::CommandGroup(v1::Task task, const NodeResources& node)
    : Group(std::move(task), node), watchdog_(task_.train().spec().recovery()) {}

void CommandGroup::Launch() {
  // The server knows this, unless the agent has just been restarted without the flag.
  if (!node_.allows_commands) {
    FailToStart(0, absl::PermissionDeniedError("it runs without --allow-commands"));
    return;
  }
  if (task_.has_train() && task_.first_rank() == 0) {
    absl::StatusOr<std::pair<Fd, int>> reserved = ReservePort(node_.address);
    if (!reserved.ok()) {
      FailToStart(0, reserved.status());
      return;
    }
    port_ = std::move(reserved->first);
    task_.set_rendezvous_address(node_.address);
    task_.set_rendezvous_port(reserved->second);
  }
  keepers_.reserve(task_.devices_size());  // The rest start while the first is being read.
  StartKeepers(task_.first_rank() == 0 ? 1 : task_.devices_size());
}

void CommandGroup::StartKeepers(int count) {
  while (!killing_ && std::ssize(keepers_) < count) {
    const absl::Status status = StartKeeper();
    if (!status.ok()) FailToStart(static_cast<int>(keepers_.size()), status);
  }
}

absl::Status CommandGroup::StartKeeper() {
  KeeperCommand command;
  KeeperCommand::Start& start = *command.mutable_start();
  *start.mutable_task() = task_;
  start.set_local_rank(static_cast<int32_t>(keepers_.size()));
  start.set_interface(InterfaceOf(node_.address));
  start.set_stop_grace_seconds(absl::ToDoubleSeconds(node_.stop_grace));
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  ASSIGN_OR_RETURN(const pid_t pid, node_.launcher.RunKeeper(ends.second.get()));
  ends.second = Fd();
  ends.first.Send(command).IgnoreError();  // If it is dead, reaping will say why.
  keepers_.push_back({.rank = task_.first_rank() + start.local_rank(),
                      .pid = pid,
                      .channel = std::move(ends.first)});
  return absl::OkStatus();
}

void CommandGroup::TellAll(void (KeeperCommand::*kind)(bool)) {
  KeeperCommand command;
  (command.*kind)(true);
  for (Keeper& keeper : keepers_) {
    if (keeper.channel && !keeper.exited) keeper.channel->Send(command).IgnoreError();
  }
}

bool CommandGroup::CallOff() {
  if (launched_) return false;
  if (!killing_ && task_.has_train()) outcome_.set_never_started(true);
  Kill();
  return true;
}

void CommandGroup::Stop() {
  if (!std::exchange(stopping_, true) && !CallOff()) TellAll(&KeeperCommand::set_stop);
}

void CommandGroup::Follow(const v1::Task& task) {
  if (task.yields() > std::exchange(yields_, task.yields()) && !CallOff()) {
    TellAll(&KeeperCommand::set_yield);
  }
  if (task.terminate()) terminate_time_ = absl::InfinitePast();
}

void CommandGroup::Kill() {
  if (std::exchange(killing_, true)) return;
  TellAll(&KeeperCommand::set_kill);
  for (Keeper& keeper : keepers_) {
    if (keeper.exited) continue;
    // One that is still reading a checkpoint does not listen.
    keeper.kill_time =
        SteadyNow() + (keeper.command_pid == 0 ? absl::ZeroDuration() : kKeeperDeadline);
  }
}

std::vector<int> CommandGroup::descriptors() const {
  std::vector<int> open;
  for (const Keeper& keeper : keepers_) {
    if (keeper.channel) open.push_back(keeper.channel->fd());
  }
  return open;
}

void CommandGroup::Service(absl::Time now) {
  if (ended()) return;
  for (Keeper& keeper : keepers_) Read(keeper, now);
  for (Keeper& keeper : keepers_) Reap(keeper, now);
  if (!launched_ && !keepers_.empty() && keepers_[0].command_pid != 0) {
    StartKeepers(task_.devices_size());
    AnnounceLaunch();
  }
  checkpoints_.Service(now);
  Watch(now);
  if (now >= terminate_time_ && !std::exchange(terminating_, true) && !CallOff()) {
    TellAll(&KeeperCommand::set_terminate);
  }
  if (now >= kill_time_) Kill();
  for (Keeper& keeper : keepers_) {
    if (keeper.pid == 0 || now < keeper.kill_time) continue;
    keeper.killed = true;
    kill(keeper.pid, SIGKILL);
  }
  orphans_ = orphans_ && node_.launcher.KillOthers();
  // Our end has the other nodes' ranks killed, and the peer that one of ours lost may be among
  // those.
  const bool awaits_cause = task_.nodes() > 1 && !killing_ && kill_time_ != absl::InfiniteFuture();
  if (orphans_ || awaits_cause) return;
  if (std::ranges::all_of(keepers_, [](const Keeper& each) { return each.pid == 0; })) {
    port_ = Fd();
    End();
  }
}

void CommandGroup::AnnounceLaunch() {
  v1::Report report;
  report.mutable_launched()->set_rendezvous_port(task_.rendezvous_port());
  for (const Keeper& keeper : keepers_) {
    if (keeper.command_pid != 0) report.mutable_launched()->add_pids(keeper.command_pid);
  }
  launched_ = report.launched().pids_size() == task_.devices_size();
  if (launched_) Report(std::move(report));
}

void CommandGroup::Read(Keeper& keeper, absl::Time now) {
  for (v1::KeeperReport said; keeper.channel;) {
    const LineChannel::Got got = keeper.channel->Poll(said).value_or(LineChannel::Got::kClosed);
    if (got == LineChannel::Got::kNothingYet) return;
    got == LineChannel::Got::kMessage ? Take(keeper, said, now) : keeper.channel.reset();
  }
}

void CommandGroup::Take(Keeper& keeper, const v1::KeeperReport& said, absl::Time now) {
  if (said.has_pid()) {
    keeper.command_pid = said.pid();
    watchdog_.NoteLife(keeper.rank, {});
  } else if (said.has_life()) {
    watchdog_.NoteLife(keeper.rank, said.life());
  } else if (said.has_suspended()) {
    keeper.suspended = said.suspended();
  } else if (said.has_exit()) {
    NoteExit(keeper, said.exit(), now);
  } else if (said.has_planning()) {
    v1::Report report;
    *report.mutable_planning() = said.planning();
    Report(std::move(report));
  } else if (said.report().has_saved()) {
    Hold(said.report().saved());
  } else {
    Report(keeper.rank, said.report());
  }
}

void CommandGroup::NoteExit(Keeper& keeper, v1::RankExit exit, absl::Time now) {
  keeper.exited = true;
  keeper.suspended = false;
  keeper.kill_time = now + kStorageDeadline;  // It may be finishing a checkpoint.
  exit.set_rank(keeper.rank);
  if (exit.signalled()) {
    terminate_time_ = now;
  } else if (!exit.has_finished()) {
    // Ranks that are being stopped have their grace, whatever becomes of the others.
    if (!terminating_) {
      kill_time_ = std::min(kill_time_, exit.failure().lost_peer() ? now + kLostPeerGrace : now);
    }
  } else if (exit.asked_to_stop()) {
    terminate_time_ = std::min(terminate_time_, now + kStorageDeadline);
  }
  *outcome_.add_exits() = std::move(exit);
}

void CommandGroup::Reap(Keeper& keeper, absl::Time now) {
  if (keeper.pid == 0 || !HasEnded(keeper.pid)) return;
  const int status = node_.launcher.Reap(std::exchange(keeper.pid, 0));
  Read(keeper, now);
  keeper.channel.reset();
  if (keeper.exited) return;
  orphans_ = true;
  v1::RankExit exit;
  exit.set_exit_code(WIFEXITED(status) ? WEXITSTATUS(status) : 0);
  exit.set_signal(WIFSIGNALED(status) ? WTERMSIG(status) : 0);
  exit.set_killed_by_agent(keeper.killed);
  if (!keeper.killed && task_.has_train()) {
    exit.mutable_failure()->set_cause(v1::Attempt::CRASH);
    exit.mutable_failure()->set_message(absl::StrCat("its keeper ", DescribeExit(status)));
  }
  NoteExit(keeper, std::move(exit), now);
}

void CommandGroup::Watch(absl::Time now) {
  // Ranks on other nodes have no reason to say or print anything.
  if (!task_.has_train() || task_.first_rank() != 0 || killing_ || terminating_ ||
      std::ranges::all_of(keepers_, &Keeper::exited)) {
    return;
  }
  if (const auto hung = watchdog_.Check(std::ranges::any_of(keepers_, &Keeper::suspended), now)) {
    outcome_.set_hung_seconds(absl::ToDoubleSeconds(*hung));
    Kill();
  }
}

}  // namespace ballast
