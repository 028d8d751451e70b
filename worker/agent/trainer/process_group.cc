#include "worker/agent/trainer/process_group.h"

#include <sys/wait.h>

#include <algorithm>

#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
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

ProcessGroup::ProcessGroup(v1::Task task, const NodeResources& node)
    : Group(std::move(task), node),
      watchdog_(task_.train().spec().recovery()),
      oom_kills_(CountOomKills(node.oom_kill_counter)) {
  // Even if it never starts: the server has abandoned whatever came after its restore point.
  if (task_.has_train())
    snapshot_room_ = node.snapshots.Prepare(task_.train(), task_.devices_size());
}

void ProcessGroup::Launch() {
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
  if (!status.ok()) FailToStart(static_cast<int>(processes_.size()), status);
}

absl::Status ProcessGroup::StartRanks() {
  if (!snapshot_room_.ok()) {
    v1::RankReport said;
    said.mutable_event()->set_kind(v1::Event::WARNING);
    said.mutable_event()->set_message(
        NoSnapshots(snapshot_room_.message(), task_.train().spec().checkpoint()));
    Report(0, said);
  }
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

absl::Status ProcessGroup::StartRank(int index, const Fd& rendezvous) {
  const int rank = task_.first_rank() + index;
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  ASSIGN_OR_RETURN(const Fd page, MakeSharedMemory("ballast-activity", sizeof(RankActivity)));
  ASSIGN_OR_RETURN(const auto mapped, MapSharedMemory(page.get(), sizeof(RankActivity)));
  std::vector<int> descriptors = node_.snapshots.SlotsOf(task_.job_id(), index);
  descriptors.insert(descriptors.begin(), {ends.second.get(), rendezvous.get(), page.get()});
  Process process{.pid = 0,
                  .channel = std::move(ends.first),
                  .log = RankLog(task_.train().folder(), rank),
                  .activity = std::reinterpret_pointer_cast<RankActivity>(mapped),
                  .exit = {}};
  process.activity->phase = v1::Attempt::STARTING;
  process.exit.set_rank(rank);
  ASSIGN_OR_RETURN(process.pid, node_.launcher.ForkRank(process.log, descriptors));
  processes_.push_back(std::move(process));
  return absl::OkStatus();
}

absl::Status ProcessGroup::StartProgram(const char* name, const Path& log,
                                        const google::protobuf::Message& request,
                                        std::vector<int> descriptors) {
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  descriptors.insert(descriptors.begin(), ends.second.get());
  Process process;
  process.log = log;
  // The submitter's settings for the hub go before ours. They could send our token elsewhere, so
  // they apply only where a command could read it anyway.
  Environment environment = node_.allows_commands ? FromProto(task_.environment()) : Environment();
  environment.merge(OwnEnvironment());
  ASSIGN_OR_RETURN(process.pid,
                   node_.launcher.Run(SiblingProgram(name), log, descriptors, environment));
  ends.second = Fd();
  process.channel.emplace(std::move(ends.first)).Send(request).IgnoreError();
  processes_.push_back(std::move(process));
  return absl::OkStatus();
}

void ProcessGroup::Stop() {
  if (std::exchange(stopping_, true)) return;
  if (task_.has_prepare()) Kill();
  if (!task_.has_train()) return;
  v1::RankCommand command;
  command.set_stop(true);
  for (Process& process : processes_) {
    if (process.channel) process.channel->Send(command).IgnoreError();
  }
}

void ProcessGroup::Follow(const v1::Task& task) {
  const int count = task.yields();
  // One rank is enough, since they vote.
  if (count <= std::exchange(yields_, count) || processes_.empty() || !processes_[0].channel)
    return;
  v1::RankCommand command;
  command.set_yield(true);
  processes_[0].channel->Send(command).IgnoreError();
}

void ProcessGroup::Kill() {
  // Afterwards our victims could not be told from the kernel's.
  NoteOomKills();
  kill_time_ = absl::InfiniteFuture();
  for (Process& process : processes_) {
    if (process.pid == 0) continue;
    if (!IsDying(process.pid)) process.exit.set_killed_by_agent(true);
    kill(process.pid, SIGKILL);
  }
}

std::vector<int> ProcessGroup::descriptors() const {
  std::vector<int> open;
  for (const Process& process : processes_) {
    if (process.channel) open.push_back(process.channel->fd());
  }
  return open;
}

void ProcessGroup::Service(absl::Time now) {
  if (ended()) return;
  for (Process& process : processes_) Read(process);
  for (Process& process : processes_) Reap(process, now);
  checkpoints_.Service(now);
  if (now >= watch_time_) Watch(now);
  // NCCL does not notice a dead peer, so survivors would wait for it.
  if (now >= kill_time_) Kill();
  if (std::ranges::all_of(processes_,
                          [](const Process& each) { return each.exit.has_finished(); })) {
    const bool all_here = task_.devices_size() == task_.train().spec().resources().ranks();
    close_time_ = std::min(close_time_, all_here ? now : now + kFinishGrace);
  }
  if (now >= close_time_) {
    for (Process& process : processes_) process.channel.reset();  // Their cue to exit.
  }
  if (std::ranges::all_of(processes_, [](const Process& each) { return each.pid == 0; })) End();
}

void ProcessGroup::Read(Process& process) {
  while (process.channel) {
    v1::Report report;
    v1::RankReport said;
    const absl::StatusOr<LineChannel::Got> got =
        task_.has_prepare() ? process.channel->Poll(*report.mutable_planning())
                            : process.channel->Poll(said);
    // One that the server cannot take would hold up every later report of the node.
    const bool broken =
        !got.ok() || said.ByteSizeLong() + report.ByteSizeLong() > kMaxRequestBytes / 2;
    if (broken) {
      // Going on would leave a hole in the history.
      process.exit.mutable_failure()->set_cause(v1::Attempt::CRASH);
      process.exit.mutable_failure()->set_message(
          "it sent its agent a broken or oversized message");
      kill_time_ = absl::InfinitePast();
    }
    if (broken || *got == LineChannel::Got::kClosed) {
      process.channel.reset();
    } else if (*got == LineChannel::Got::kNothingYet) {
      return;
    } else if (task_.has_prepare()) {
      Report(std::move(report));
    } else {
      Take(process, std::move(said));
    }
  }
}

void ProcessGroup::Take(Process& process, v1::RankReport said) {
  if (said.has_failure()) {
    *process.exit.mutable_failure() = said.failure();
  } else if (said.has_finished()) {
    process.exit.set_finished(said.finished());
  } else if (said.has_saved()) {
    Hold(said.saved());
  } else {
    watchdog_.NoteStep(absl::Seconds(said.progress().step().seconds()));
    Report(process.exit.rank(), std::move(said));
  }
}

void ProcessGroup::Reap(Process& process, absl::Time now) {
  if (process.pid == 0 || !HasEnded(process.pid)) return;
  NoteOomKills();
  const int status = node_.launcher.Reap(std::exchange(process.pid, 0));
  Read(process);  // Its exit report.
  process.channel.reset();

  v1::RankExit& exit = process.exit;
  exit.set_exit_code(WIFEXITED(status) ? WEXITSTATUS(status) : 0);
  exit.set_signal(WIFSIGNALED(status) ? WTERMSIG(status) : 0);
  if (exit.signal() != SIGKILL) {  // It got there first.
    exit.set_killed_by_agent(false);
    exit.set_killed_for_memory(false);
  }
  if (status != 0) exit.set_last_lines(LastLines(process.log));
  if (process.activity) {
    exit.set_phase(static_cast<v1::Attempt::Phase>(process.activity->phase.load()));
    exit.set_collectives(process.activity->collectives);
  }
  *outcome_.add_exits() = exit;
  if (!exit.has_finished()) {
    kill_time_ = std::min(kill_time_, exit.failure().lost_peer() ? now + kLostPeerGrace : now);
  }
}

void ProcessGroup::Watch(absl::Time now) {
  watch_time_ = now + Watchdog::kPeriod;
  NoteOomKills();
  if (!task_.has_train() || processes_.empty() || outcome_.hung_seconds() > 0) return;
  std::vector<const RankActivity*> ranks;
  ranks.reserve(processes_.size());
  for (const Process& process : processes_) ranks.push_back(process.activity.get());
  const std::optional<absl::Duration> hung = watchdog_.Check(ranks, now);
  // Also without a hang here: another node may be the first to call it one.
  for (int index = 0; Process& process : processes_) {
    process.exit.set_silent_seconds(absl::ToDoubleSeconds(watchdog_.Silence(index++)));
  }
  if (!hung) return;
  outcome_.set_hung_seconds(absl::ToDoubleSeconds(*hung));
  Kill();
}

// The count covers the whole control group, so a kill is ours only if one of ours is dying of it.
void ProcessGroup::NoteOomKills() {
  const int64_t kills = CountOomKills(node_.oom_kill_counter);
  if (kills <= std::exchange(oom_kills_, kills)) return;
  for (Process& process : processes_) {
    if (process.pid != 0 && !process.exit.killed_by_agent() && IsDying(process.pid)) {
      process.exit.set_killed_for_memory(true);
    }
  }
}

}  // namespace ballast
