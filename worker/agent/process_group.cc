#include "worker/agent/process_group.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>

#include "common/job_folder.h"
#include "common/manifest.h"
#include "common/process.h"
#include "common/proto_json.h"
#include "common/rpc.h"

namespace ballast {
namespace {

// After a rank that only lost a peer, how long to wait for the death behind it.
// Killing the rest at once could hide the culprit among our own victims.
constexpr absl::Duration kEchoGrace = absl::Seconds(3);

// A listening socket on a free port of `address`, and that port.
absl::StatusOr<std::pair<Fd, int>> Listen(const std::string& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(address.c_str(), "0", &hints, &found); error != 0) {
    return absl::UnavailableError(absl::StrCat(address, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  Fd listener(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in6 bound{};  // The port lies at the same place for both families.
  socklen_t size = sizeof bound;
  if (!listener.valid() || bind(listener.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0 ||
      getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return Errno(address);
  }
  return std::pair(std::move(listener), static_cast<int>(ntohs(bound.sin6_port)));
}

}  // namespace

void ProcessGroup::Start(const NodeFacts& node) {
  absl::Status status;
  if (task_.has_train()) {
    status = StartRanks(node);
  } else {
    status =
        Launch({SiblingProgram("ballast-plan")}, Path(task_.job_folder()) / "prepare.log", Fd());
    if (status.ok()) processes_.back().channel->Send(task_.prepare()).IgnoreError();
  }
  if (status.ok()) return;
  v1::RankExit& exit = *exits_.add_exits();
  exit.set_rank(static_cast<int32_t>(processes_.size()));
  exit.set_exit_code(1);
  exit.set_last_lines(AsUtf8(absl::StrCat("The agent could not start it: ", status.message())));
  Kill();
}

absl::Status ProcessGroup::StartRanks(const NodeFacts& node) {
  ASSIGN_OR_RETURN(const auto rendezvous, Listen(node.address));
  const Fd none;
  v1::Report report;
  for (int rank = 0; rank < task_.devices_size(); ++rank) {
    RETURN_IF_ERROR(Launch({TrainerProgram(), "rank"}, RankLog(task_.train().folder(), rank),
                           rank == 0 ? rendezvous.first : none));
    report.mutable_launched()->add_pids(processes_.back().pid);
  }
  Report(report);
  v1::RankCommand command;
  v1::RankCommand::Start& start = *command.mutable_start();
  *start.mutable_assignment() = task_.train();
  start.set_address(node.address);
  start.set_rendezvous_port(rendezvous.second);
  start.set_slot_memory_bytes(node.slot_memory_bytes);
  for (Process& process : processes_) {
    start.set_rank(process.exit.rank());
    start.set_device(task_.devices(start.rank()));
    process.channel->Send(command).IgnoreError();  // If it is dead, reaping will say why.
  }
  return absl::OkStatus();
}

absl::Status ProcessGroup::Launch(std::vector<std::string> arguments, const Path& log,
                                  const Fd& rendezvous) {
  RETURN_IF_ERROR(MakeFolders(log.parent_path()));
  ASSIGN_OR_RETURN(const File output, File::Open(log, O_WRONLY | O_CREAT | O_APPEND));
  ASSIGN_OR_RETURN(const File nothing, File::Open("/dev/null", O_RDONLY));
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  Command command{.arguments = std::move(arguments),
                  .descriptors = {{STDIN_FILENO, nothing.fd()},
                                  {STDOUT_FILENO, output.fd()},
                                  {STDERR_FILENO, output.fd()},
                                  {kChannelFd, ends.second.get()}},
                  .own_session = true};
  if (rendezvous.valid()) command.descriptors[kRendezvousFd] = rendezvous.get();
  ASSIGN_OR_RETURN(const pid_t pid, Spawn(command));
  Process process{.pid = pid, .channel = std::move(ends.first), .log = log, .exit = {}};
  process.exit.set_rank(static_cast<int32_t>(processes_.size()));
  processes_.push_back(std::move(process));
  return absl::OkStatus();
}

void ProcessGroup::Stop() {
  if (std::exchange(stopping_, true)) return;
  if (!task_.has_train()) {
    Kill();
    return;
  }
  v1::RankCommand command;
  command.set_stop(true);
  for (Process& process : processes_) {
    if (process.channel) process.channel->Send(command).IgnoreError();
  }
}

void ProcessGroup::Kill() {
  kill_time_ = absl::InfiniteFuture();
  for (Process& process : processes_) {
    if (process.pid == 0) continue;
    process.exit.set_killed_by_agent(true);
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
  if (ended_) return;
  for (Process& process : processes_) Read(process);
  for (Process& process : processes_) Reap(process, now);
  // NCCL does not notice a dead peer, so survivors would wait for it.
  if (now >= kill_time_) Kill();
  if (std::ranges::all_of(processes_,
                          [](const Process& each) { return each.exit.has_finished(); })) {
    for (Process& process : processes_) process.channel.reset();  // Their cue to exit.
  }
  if (std::ranges::any_of(processes_, [](const Process& each) { return each.pid != 0; })) return;
  ended_ = true;
  if (task_.has_train()) ReportMissedCheckpoints();
  v1::Report report;
  *report.mutable_ended() = exits_;
  Report(report);
}

void ProcessGroup::Read(Process& process) {
  while (process.channel) {
    v1::Report report;
    v1::RankReport said;
    const absl::StatusOr<LineChannel::Got> got =
        task_.has_train() ? process.channel->Poll(said)
                          : process.channel->Poll(*report.mutable_planning());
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
    } else if (said.has_failure()) {
      *process.exit.mutable_failure() = said.failure();
    } else if (said.has_finished()) {
      process.exit.set_finished(said.finished());
    } else {
      if (said.has_saved()) saved_step_ = said.saved().checkpoint().step();
      if (task_.has_train()) {
        report.mutable_from_rank()->set_rank(process.exit.rank());
        *report.mutable_from_rank()->mutable_report() = std::move(said);
      }
      Report(std::move(report));
    }
  }
}

void ProcessGroup::Reap(Process& process, absl::Time now) {
  siginfo_t info{};
  if (process.pid == 0 || waitid(P_PID, process.pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 ||
      info.si_pid == 0) {
    return;
  }
  // While it is unreaped its number cannot be reused, so this hits only its own children.
  kill(-process.pid, SIGKILL);
  const int status = WaitFor(std::exchange(process.pid, 0));
  Read(process);  // Its last words.
  process.channel.reset();

  v1::RankExit& exit = process.exit;
  exit.set_exit_code(WIFEXITED(status) ? WEXITSTATUS(status) : 0);
  exit.set_signal(WIFSIGNALED(status) ? WTERMSIG(status) : 0);
  if (exit.signal() != SIGKILL) exit.set_killed_by_agent(false);  // It got there first.
  if (status != 0) exit.set_last_lines(LastLines(process.log));
  *exits_.add_exits() = exit;
  if (!exit.has_finished()) {
    kill_time_ = std::min(kill_time_, exit.failure().lost_peer() ? now + kEchoGrace : now);
  }
}

// Rank 0 may die between publishing a manifest and saying so. The shards were
// synced before it, and are verified when they are restored.
void ProcessGroup::ReportMissedCheckpoints() {
  for (const auto& [step, folder] : CheckpointFoldersIn(task_.train().folder())) {
    if (step <= saved_step_) continue;
    const absl::StatusOr<v1::Manifest> manifest = ReadManifest(folder);
    if (!manifest.ok() || !SyncFolder(folder).ok()) continue;
    v1::Report report;
    *report.mutable_from_rank()->mutable_report()->mutable_saved() =
        DescribeCheckpoint(*manifest, folder);
    Report(report);
  }
}

void ProcessGroup::Report(v1::Report report) {
  report.set_job_id(task_.job_id());
  report.set_task(task_.number());
  reporter_(std::move(report));
}

}  // namespace ballast
