#include "worker/agent/command/command_group.h"

#include <algorithm>
#include <csignal>

#include "common/base/units.h"
#include "common/ipc/process.h"
#include "worker/agent/link/network.h"

namespace ballast {
namespace {

using v1::KeeperCommand;

// A keeper that has not ended its rank by then is killed, and the agent does that instead.
constexpr absl::Duration kKeeperDeadline = absl::Seconds(10);

}  // namespace

CommandGroup::CommandGroup(v1::Task task, const NodeResources& node)
    : Group(std::move(task), node, kCommandTimeouts) {
  // Until the command runs, it is the storage that we wait for.
  watchdog_.ExpectReports(true);
}

void CommandGroup::Launch() {
  if (task_.has_train() && task_.first_rank() == 0) {
    absl::StatusOr<std::pair<Fd, int>> reserved = ReservePort(node_.address);
    if (!reserved.ok()) {
      FailToStart(reserved.status());
      return;
    }
    port_ = std::move(reserved->first);
    task_.set_rendezvous_address(node_.address);
    task_.set_rendezvous_port(reserved->second);
  }
  StartKeepers(task_.first_rank() == 0 || task_.staged() ? 1 : task_.devices_size());
}

void CommandGroup::StartKeepers(int count) {
  while (stage_ == Stage::kLaunching && std::ssize(keepers_) < count) {
    const absl::Status status = StartKeeper();
    if (!status.ok()) FailToStart(status);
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
  std::vector<int> descriptors;
  if (task_.has_train()) descriptors = node_.snapshots.SlotsOf(task_.job_id(), start.local_rank());
  start.set_snapshots(!descriptors.empty());
  descriptors.insert(descriptors.begin(), ends.second.get());
  ASSIGN_OR_RETURN(const pid_t pid, node_.launcher.RunKeeper(descriptors));
  ends.second = Fd();
  ends.first.Send(command).IgnoreError();  // If it is dead, reaping will say why.
  processes_.push_back({.pid = pid, .channel = std::move(ends.first)});
  if (keepers_.emplace_back(); keepers_.size() == 1)
    keepers_[0].signs.phase = v1::Attempt::STARTING;
  return absl::OkStatus();
}

void CommandGroup::AnnounceLaunch() {
  v1::Report report;
  report.mutable_launched()->set_rendezvous_port(task_.rendezvous_port());
  for (const Keeper& keeper : keepers_) {
    if (keeper.command_pid != 0) report.mutable_launched()->add_pids(keeper.command_pid);
  }
  if (report.launched().pids_size() != task_.devices_size()) return;
  announced_ = true;
  stage_ = std::max(stage_, Stage::kRunning);
  Report(std::move(report));
}

void CommandGroup::TellAll(void (KeeperCommand::*kind)(bool)) {
  KeeperCommand command;
  (command.*kind)(true);
  for (size_t index = 0; index < keepers_.size(); ++index) {
    std::optional<LineChannel>& channel = processes_[index].channel;
    if (channel && !keepers_[index].exited) channel->Send(command).IgnoreError();
  }
}

void CommandGroup::Ask(void (KeeperCommand::*kind)(bool)) {
  if (stage_ != Stage::kLaunching) return TellAll(kind);
  if (task_.has_train()) outcome_.set_never_started(true);
  Kill();
}

void CommandGroup::AskToStop() { Ask(&KeeperCommand::set_stop); }

void CommandGroup::AskToYield() { Ask(&KeeperCommand::set_yield); }

void CommandGroup::Follow(const v1::Task& task) {
  Group::Follow(task);
  if (task.terminate()) terminate_time_ = absl::InfinitePast();
}

void CommandGroup::Kill() {
  if (std::exchange(stage_, Stage::kKilling) == Stage::kKilling) return;
  TellAll(&KeeperCommand::set_kill);
  for (Keeper& keeper : keepers_) {
    if (keeper.exited) continue;
    // One that is still reading a checkpoint does not listen.
    keeper.kill_time =
        SteadyNow() + (keeper.command_pid == 0 ? absl::ZeroDuration() : kKeeperDeadline);
  }
}

bool CommandGroup::Advance(absl::Time now) {
  if (!announced_ && !keepers_.empty() && keepers_[0].command_pid != 0) {
    StartKeepers(task_.devices_size());
    AnnounceLaunch();
  }
  if (now >= terminate_time_ && stage_ < Stage::kTerminating) {
    Ask(&KeeperCommand::set_terminate);
    stage_ = std::max(stage_, Stage::kTerminating);
  }
  for (size_t index = 0; index < keepers_.size(); ++index) {
    if (processes_[index].pid == 0 || now < keepers_[index].kill_time) continue;
    keepers_[index].killed = true;
    kill(processes_[index].pid, SIGKILL);
  }
  orphans_ = orphans_ && node_.launcher.KillOthers();
  // Our end has the other nodes' ranks killed, and the peer that one of ours lost may be among
  // those.
  const bool awaits_cause =
      task_.nodes() > 1 && stage_ != Stage::kKilling && kill_time_ != absl::InfiniteFuture();
  if (std::ranges::all_of(keepers_, &Keeper::exited)) port_ = Fd();
  return !orphans_ && !awaits_cause;
}

bool CommandGroup::ReadOne(int index, absl::Time now) {
  std::optional<LineChannel>& channel = processes_[index].channel;
  if (!channel) return false;
  v1::KeeperReport said;
  const LineChannel::Got got = channel->Poll(said).value_or(LineChannel::Got::kClosed);
  if (got == LineChannel::Got::kClosed) channel.reset();
  if (got != LineChannel::Got::kMessage) return false;
  if (said.has_pid()) keepers_[index].command_pid = said.pid();
  if (said.has_pid() || said.has_life()) {
    NoteLife(index, said.life());
  } else if (said.has_suspended()) {
    keepers_[index].suspended = said.suspended();
  } else if (said.has_slot_bytes()) {
    GrantSlots(index, said.slot_bytes());
  } else if (said.has_exit()) {
    NoteExit(index, said.exit(), now);
  } else if (said.has_planning()) {
    v1::Report report;
    *report.mutable_planning() = said.planning();
    Report(std::move(report));
  } else if (said.report().has_saved()) {
    Hold(said.report().saved());
  } else {
    Report(task_.first_rank() + index, said.report());
  }
  return true;
}

void CommandGroup::GrantSlots(int index, int64_t bytes) {
  const absl::Status room = node_.snapshots.Resize(task_.train(), index, bytes);
  if (!room.ok() && !std::exchange(warned_of_room_, true)) WarnOfNoSnapshots(room);
  if (task_.first_rank() + index == 0) {
    v1::RankReport said;
    said.set_snapshots(room.ok() && bytes > 0);
    Report(0, std::move(said));
  }
  KeeperCommand command;
  command.set_slots_granted(room.ok());
  if (auto& channel = processes_[index].channel) channel->Send(command).IgnoreError();
}

void CommandGroup::NoteLife(int index, const v1::KeeperReport::Life& life) {
  // A script that is stuck may well go on printing.
  if (stepping_ && !life.spoke()) return;
  ++keepers_[index].signs.moves;
  // A process that is suspended may be one that the script can do without.
  for (Keeper& keeper : keepers_) ++keeper.signs.heartbeats;
  if (index != 0) return;
  keepers_[0].signs.phase = life.phase();
  stepping_ = life.stepping();
  watchdog_.ExpectReports(stepping_);
}

std::vector<SignsOfLife> CommandGroup::Look() {
  std::vector<SignsOfLife> ranks;
  // Ranks on other nodes have no reason to say or print anything.
  if (!task_.has_train() || task_.first_rank() != 0 || stage_ >= Stage::kTerminating ||
      std::ranges::all_of(keepers_, &Keeper::exited)) {
    return ranks;
  }
  for (Keeper& keeper : keepers_) {
    if (!keeper.suspended) ++keeper.signs.heartbeats;
    ranks.push_back(keeper.signs);
  }
  return ranks;
}

void CommandGroup::NoteExit(int index, v1::RankExit exit, absl::Time now) {
  Keeper& keeper = keepers_[index];
  keeper.exited = true;
  keeper.suspended = false;
  keeper.kill_time = now + kStorageDeadline;  // It may be finishing a checkpoint.
  exit.set_rank(task_.first_rank() + index);
  if (exit.signalled()) {
    terminate_time_ = now;
  } else if (!exit.has_finished()) {
    // Ranks that are being stopped have their grace, whatever becomes of the others.
    if (stage_ != Stage::kTerminating) AbortAfter(exit, now);
  } else if (exit.asked_to_stop()) {
    terminate_time_ = std::min(terminate_time_, now + kStorageDeadline);
  }
  *outcome_.add_exits() = std::move(exit);
}

void CommandGroup::OnEnded(int index, absl::Time now) {
  v1::RankExit exit;
  Reap(index, exit, now);
  const Keeper& keeper = keepers_[index];
  if (keeper.exited) return;
  orphans_ = true;
  exit.set_killed_by_agent(keeper.killed);
  if (!keeper.killed && task_.has_train()) {
    exit.mutable_failure()->set_cause(v1::Attempt::CRASH);
    exit.mutable_failure()->set_message(
        absl::StrCat("its keeper ", DescribeExit(exit.exit_code(), exit.signal())));
  }
  NoteExit(index, std::move(exit), now);
}

}  // namespace ballast
