#include "worker/agent/trainer/trainer_group.h"

#include <sys/stat.h>

#include <algorithm>
#include <csignal>

#include "common/base/units.h"
#include "common/ipc/process.h"
#include "common/ipc/shared_memory.h"
#include "common/machine/machine.h"
#include "common/rpc/rpc.h"
#include "common/storage/job_folder.h"
#include "worker/agent/link/network.h"

namespace ballast {
namespace {

// Ranks on other nodes may still be in the last collective when ours have finished.
constexpr absl::Duration kFinishGrace = absl::Seconds(1);

}  // namespace

TrainerGroup::TrainerGroup(v1::Task task, const NodeResources& node)
    : Group(std::move(task), node, kTrainerTimeouts),
      oom_kills_(CountOomKills(node.oom_kill_counter)) {}

void TrainerGroup::Launch() {
  absl::Status status;
  if (task_.has_train()) {
    status = StartRanks();
  } else if (task_.has_prepare()) {
    status = StartProgram("ballast-plan", PreparationLog(task_.job_folder()), task_.prepare(), {});
  } else {
    const v1::Snapshot& snapshot = task_.rescue().assignment().snapshot();
    status = StartProgram("ballast-rescue", RescueLog(task_.job_folder()), task_.rescue(),
                          node_.snapshots.Find(task_.job_id(), snapshot));
    kill_time_ = SteadyNow() + kStorageDeadline;
  }
  if (!status.ok()) FailToStart(status);
}

absl::Status TrainerGroup::StartRanks() {
  ASSIGN_OR_RETURN(const auto rendezvous, Listen(node_.address));
  v1::RankCommand command;
  v1::RankCommand::Start& start = *command.mutable_start();
  *start.mutable_assignment() = task_.train();
  start.set_address(node_.address);
  const bool leads = task_.first_rank() == 0;
  start.set_rendezvous_address(leads ? node_.address : task_.rendezvous_address());
  start.set_rendezvous_port(leads ? rendezvous.second : task_.rendezvous_port());
  start.set_rendezvous_secret(leads ? RandomHex(16) : task_.rendezvous_secret());
  start.set_slot_memory_bytes(node_.slot_memory_bytes);
  start.set_gpu_host_memory_bytes(node_.gpu_host_memory_bytes);
  start.set_gpu_host_cores(node_.gpu_host_cores);
  start.set_cores(node_.cores / task_.devices_size());
  start.set_snapshots_copied(CopiesSnapshots());
  start.set_snapshots(!node_.snapshots.SlotsOf(task_.job_id(), 0).empty());
  v1::Report report;
  report.mutable_launched()->set_rendezvous_port(start.rendezvous_port());
  report.mutable_launched()->set_rendezvous_secret(start.rendezvous_secret());
  for (int index = 0; index < task_.devices_size(); ++index) {
    RETURN_IF_ERROR(StartRank(index, rendezvous.first));
    report.mutable_launched()->add_pids(processes_.back().pid);
    start.set_rank(task_.first_rank() + index);
    start.set_device(task_.devices(index));
    processes_.back().channel->Send(command).IgnoreError();  // If it is dead, reaping will say why.
  }
  Report(report);
  return absl::OkStatus();
}

absl::Status TrainerGroup::StartRank(int index, const Fd& rendezvous) {
  const int rank = task_.first_rank() + index;
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  ASSIGN_OR_RETURN(const Fd page, MakeSharedMemory("ballast-activity", sizeof(RankActivity)));
  ASSIGN_OR_RETURN(const auto mapped, MapSharedMemory(page.get(), sizeof(RankActivity)));
  std::vector<int> descriptors = node_.snapshots.SlotsOf(task_.job_id(), index);
  descriptors.insert(descriptors.begin(), {ends.second.get(), rendezvous.get(), page.get()});
  Member member{.log = RankLog(task_.train().folder(), rank),
                .activity = std::reinterpret_pointer_cast<RankActivity>(mapped)};
  member.activity->phase = v1::Attempt::STARTING;
  const Path program =
      task_.train().plan().model().has_module() ? TransformersProgram() : TrainerProgram();
  ASSIGN_OR_RETURN(const pid_t pid, node_.launcher.ForkRank(program, member.log, descriptors));
  processes_.push_back({.pid = pid, .channel = std::move(ends.first)});
  member.inherited_bytes = AnonymousBytes(pid);
  members_.push_back(std::move(member));
  return absl::OkStatus();
}

absl::Status TrainerGroup::StartProgram(const char* name, const Path& log,
                                        const google::protobuf::Message& request,
                                        std::vector<int> descriptors) {
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  descriptors.insert(descriptors.begin(), ends.second.get());
  const Environment environment = HubEnvironment(task_.environment(), node_.allows_commands);
  ASSIGN_OR_RETURN(const pid_t pid,
                   node_.launcher.Run(SiblingProgram(name), log, descriptors, environment));
  ends.second = Fd();
  ends.first.Send(request).IgnoreError();
  processes_.push_back({.pid = pid, .channel = std::move(ends.first)});
  members_.push_back({.log = log});
  return absl::OkStatus();
}

void TrainerGroup::AskToStop() {
  if (task_.has_prepare()) Kill();
  if (!task_.has_train()) return;
  v1::RankCommand command;
  command.set_stop(true);
  for (Process& process : processes_) {
    if (process.channel) process.channel->Send(command).IgnoreError();
  }
}

void TrainerGroup::AskToYield() {
  if (processes_.empty()) return;
  v1::RankCommand command;
  command.set_yield(true);
  // One rank is enough, since they vote.
  if (auto& channel = processes_[0].channel) channel->Send(command).IgnoreError();
}

void TrainerGroup::Kill() {
  // Afterwards our victims could not be told from the kernel's.
  NoteOomKills();
  kill_time_ = absl::InfiniteFuture();
  for (size_t index = 0; index < processes_.size(); ++index) {
    const pid_t pid = processes_[index].pid;
    if (pid == 0) continue;
    if (!IsDying(pid)) members_[index].exit.set_killed_by_agent(true);
    kill(pid, SIGKILL);
  }
}

bool TrainerGroup::Advance(absl::Time now) {
  if (std::ranges::all_of(members_, [](const Member& each) { return each.exit.has_finished(); })) {
    const bool all_here = task_.devices_size() == task_.train().spec().resources().ranks();
    close_time_ = std::min(close_time_, all_here ? now : now + kFinishGrace);
  }
  if (now >= close_time_) {
    for (Process& process : processes_) process.channel.reset();  // Their cue to exit.
  }
  return true;
}

bool TrainerGroup::ReadOne(int index, absl::Time /*now*/) {
  std::optional<LineChannel>& channel = processes_[index].channel;
  if (!channel) return false;
  v1::Report report;
  v1::RankReport said;
  const absl::StatusOr<LineChannel::Got> got =
      task_.has_prepare() ? channel->Poll(*report.mutable_planning()) : channel->Poll(said);
  // One that the server cannot take would hold up every later report of the node.
  const bool broken =
      !got.ok() || said.ByteSizeLong() + report.ByteSizeLong() > kMaxRequestBytes / 2;
  if (broken) {
    // Going on would leave a hole in the history.
    v1::RankFailure& failure = *members_[index].exit.mutable_failure();
    failure.set_cause(v1::Attempt::CRASH);
    failure.set_message("it sent its agent a broken or oversized message");
    kill_time_ = absl::InfinitePast();
  }
  if (broken || *got == LineChannel::Got::kClosed) channel.reset();
  if (broken || *got != LineChannel::Got::kMessage) return false;
  task_.has_prepare() ? static_cast<void>(Report(std::move(report))) : Take(index, std::move(said));
  return true;
}

void TrainerGroup::Take(int index, v1::RankReport said) {
  if (said.has_failure()) {
    *members_[index].exit.mutable_failure() = said.failure();
  } else if (said.has_finished()) {
    members_[index].exit.set_finished(said.finished());
  } else if (said.has_saved()) {
    Hold(said.saved());
  } else {
    if (said.progress().has_step()) watchdog_.ExpectReports(true);
    watchdog_.NoteStep(absl::Seconds(said.progress().step().seconds()));
    Report(task_.first_rank() + index, std::move(said));
  }
}

void TrainerGroup::OnEnded(int index, absl::Time now) {
  NoteOomKills();
  auto& [log, activity, exit, inherited_bytes] = members_[index];
  Reap(index, exit, now);
  if (exit.signal() != SIGKILL) {  // It got there first.
    exit.set_killed_by_agent(false);
    exit.set_killed_for_memory(false);
  }
  if (exit.exit_code() != 0 || exit.signal() != 0) exit.set_last_lines(LastLines(log));
  if (activity) {
    exit.set_phase(static_cast<v1::Attempt::Phase>(activity->phase.load()));
    exit.set_collectives(activity->collectives);
    // Also without a hang here: another node may be the first to call it one.
    exit.set_silent_seconds(absl::ToDoubleSeconds(watchdog_.Silence(index)));
  }
  *outcome_.add_exits() = exit;
  // The last to end has the say, since a rank that is dying seems to hold nothing.
  for (v1::RankExit& each : *outcome_.mutable_exits()) {
    if (each.killed_for_memory()) each.set_host_room_bytes(HostRoomBytes());
  }
  if (!exit.has_finished()) AbortAfter(exit, now);
}

std::vector<SignsOfLife> TrainerGroup::Look() {
  NoteOomKills();
  if (task_.wanted_room_bytes() > 0 && room_.Look(HostRoomBytes(), SteadyNow())) {
    room_.BeginAgain();
    v1::RankReport said;
    said.set_room_again(true);
    Report(task_.first_rank(), said);
  }
  std::vector<SignsOfLife> ranks;
  for (const Member& member : members_) {
    if (!member.activity) continue;
    ranks.push_back({.heartbeats = member.activity->heartbeats,
                     .moves = member.activity->moves,
                     .phase = static_cast<v1::Attempt::Phase>(member.activity->phase.load())});
  }
  return ranks;
}

int64_t TrainerGroup::HostRoomBytes() const {
  int64_t bytes = AvailableMemoryBytes();
  for (int index = 0; index < std::ssize(processes_); ++index) {
    if (const pid_t pid = processes_[index].pid; pid != 0) {
      bytes += std::max<int64_t>(0, AnonymousBytes(pid) - members_[index].inherited_bytes);
    }
    for (const int slot : node_.snapshots.SlotsOf(task_.job_id(), index)) {
      struct stat info{};
      if (fstat(slot, &info) == 0) bytes += info.st_blocks * S_BLKSIZE;
    }
  }
  return bytes;
}

// The count covers the whole control group, so a kill is ours only if one of ours is dying of it.
void TrainerGroup::NoteOomKills() {
  const int64_t kills = CountOomKills(node_.oom_kill_counter);
  if (kills <= std::exchange(oom_kills_, kills)) return;
  for (size_t index = 0; index < processes_.size(); ++index) {
    const pid_t pid = processes_[index].pid;
    v1::RankExit& exit = members_[index].exit;
    if (pid != 0 && !exit.killed_by_agent() && IsDying(pid)) exit.set_killed_for_memory(true);
  }
}

}  // namespace ballast
