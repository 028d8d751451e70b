#include "worker/agent/keeper/keeper.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include "absl/strings/match.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/checkpoint/script_checkpoint.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/ipc/line_channel.h"
#include "common/job/command_job.h"
#include "common/machine/machine.h"
#include "common/storage/fence.h"
#include "common/storage/job_folder.h"
#include "worker/agent/keeper/exit_report.h"
#include "worker/agent/keeper/log_pump.h"
#include "worker/agent/keeper/python_hook.h"
#include "worker/agent/keeper/script_account.h"
#include "worker/agent/keeper/script_process.h"
#include "worker/agent/keeper/script_saver.h"
#include "worker/agent/keeper/script_socket.h"
#include "worker/agent/keeper/shutdown.h"
#include "worker/agent/watch/process_tree.h"
#include "worker/agent/watch/watchdog.h"

namespace ballast {
namespace {

using v1::Attempt;
using v1::KeeperCommand;
using v1::KeeperReport;

// A large process takes seconds to die of the kernel's kill.
constexpr absl::Duration kOomWindow = absl::Seconds(10);
// For so long, a command that has not made a sound yet is alive if it computes, as imports do.
constexpr absl::Duration kQuietStart = absl::Minutes(5);
constexpr absl::Duration kLookPeriod = absl::Milliseconds(500);
constexpr int kMostPendingSaves = 100;
// From the thread that watches the fence to the loop.
constexpr int kFenceSignal = SIGUSR1;

// Runs one rank.
class Keeper {
 public:
  Keeper(LineChannel& agent, const Signals& signals, KeeperCommand::Start start,
         ScriptSocket socket)
      : agent_(agent),
        signals_(signals),
        start_(std::move(start)),
        attempt_(start_.task().train()),
        greeting_(GreetingOf(start_)),
        socket_(std::move(socket)),
        slots_(start_.snapshots() ? std::vector{kChannelFd + 1, kChannelFd + 2}
                                  : std::vector<int>()),
        account_(RankOf(start_), attempt_.attempt(),
                 std::max(attempt_.checkpoint_step(), attempt_.snapshot().state().step()),
                 absl::Now()),
        saver_(attempt_),
        shutdown_(RankOf(start_) == 0, absl::Seconds(start_.stop_grace_seconds())) {}

  void Run() {
    if (const absl::Status status = Launch(); !status.ok()) {
      SendExit(FailedLaunch(status));
      return;
    }
    while (!exited_ || saver_.pending() > 0) {
      Wait();
      const absl::Time now = SteadyNow();
      HandleCommands(now);
      Listen(now);
      Answer();
      if (exited_) continue;
      if (now >= tick_time_) Tick(now);
      EnforceDeadlines(now);
    }
  }

 private:
  absl::Status Launch() {
    RETURN_IF_ERROR(MakeFolder(attempt_.folder()));
    RETURN_IF_ERROR(MakeFolder(LastingFolder(start_.task().job_folder())));
    if (RankOf(start_) == 0 || (attempt_.staged() && start_.local_rank() == 0)) {
      RETURN_IF_ERROR(WritePythonHook(attempt_.folder()));
    }
    WatchFence(attempt_.folder(), [] { kill(getpid(), kFenceSignal); });
    RETURN_IF_ERROR(FindRestorePoint());
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return Errno("pipe");
    const Fd output(ends[1]);
    log_.emplace(Fd(ends[0]), RankLog(attempt_.folder(), RankOf(start_)));
    oom_kills_ = CountOomKills(oom_counter_);
    RETURN_IF_ERROR(
        process_.Start(attempt_.spec(), WorkdirOf(attempt_.spec(), start_.task().job_folder()),
                       EnvironmentOf(start_, OwnEnvironment(), socket_.name()), output.get()));
    quiet_until_ = SteadyNow() + kQuietStart;
    KeeperReport report;
    report.set_pid(process_.pid());
    Send(report);
    return absl::OkStatus();
  }

  absl::Status FindRestorePoint() {
    const bool is_fetched = !attempt_.restore_folder().empty();
    if (attempt_.has_snapshot() && is_fetched) {
      *greeting_.mutable_resume_state() = attempt_.snapshot().state();
      return absl::OkStatus();
    }
    if (attempt_.has_snapshot()) {
      const auto holds = [&](int slot) { return SnapshotSlot(slot).Holds(attempt_.snapshot()); };
      if (std::ranges::any_of(slots_, holds)) return absl::OkStatus();
      return absl::NotFoundError("the snapshot to start from is not in its slots");
    }
    const std::string& folder = greeting_.resume_folder();
    if (folder.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const v1::Manifest manifest, RankOf(start_) == 0 && !is_fetched
                                                      ? VerifyScriptCheckpoint(folder)
                                                      : ReadManifest(folder));
    *greeting_.mutable_resume_state() = manifest.state();
    return absl::OkStatus();
  }

  v1::RankExit FailedLaunch(const absl::Status& status) const {
    v1::RankExit exit;
    exit.set_exit_code(1);
    v1::RankFailure& failure = *exit.mutable_failure();
    failure.set_message(AsUtf8(status.message()));
    failure.set_cause(absl::IsInvalidArgument(status) ? Attempt::INVALID : Attempt::CRASH);
    failure.set_checkpoint_damaged(absl::IsDataLoss(status) && !attempt_.checkpoint().empty());
    failure.set_storage_away(absl::IsUnavailable(status));
    if (absl::IsDataLoss(status) || failure.storage_away()) failure.set_cause(Attempt::STORAGE);
    return exit;
  }

  void Wait() {
    const absl::Time now = SteadyNow();
    std::vector<pollfd> watched;
    for (const int fd : {signals_.fd(), saver_.fd(), orphaned_ ? -1 : agent_.fd()}) {
      watched.push_back({.fd = fd, .events = POLLIN, .revents = 0});
    }
    const bool held_back = saver_.pending() < kMostPendingSaves && !socket_.Watch(watched, now);
    const bool soon = held_back || backlog_ || killing() || process_.status();
    poll(watched.data(), watched.size(),
         soon ? 5 : static_cast<int>(absl::ToInt64Milliseconds(Watchdog::kPeriod)));
  }

  void HandleCommands(absl::Time now) {
    while (const int signal = signals_.Wait(absl::ZeroDuration())) {
      if (signal == SIGCHLD) continue;
      Do(signal == kFenceSignal ? shutdown_.Kill() : shutdown_.OnSignal(now));
    }
    for (KeeperCommand command; !orphaned_;) {
      const LineChannel::Got got = agent_.Poll(command).value_or(LineChannel::Got::kClosed);
      if (got == LineChannel::Got::kNothingYet) break;
      orphaned_ = got == LineChannel::Got::kClosed;
      if (orphaned_ || command.kill()) {
        Do(shutdown_.Kill());
        continue;
      }
      Listen(now);  // Its `hello` may be waiting.
      if (command.has_slots_granted()) {
        v1::ScriptCommand answer;
        answer.set_slots_granted(command.slots_granted());
        socket_.Send(answer);
      }
      if (command.stop()) Do(shutdown_.Stop(now));
      if (command.yield()) Do(shutdown_.Yield(now));
      if (command.terminate()) Do(shutdown_.Terminate(now));
    }
  }

  bool killing() const { return shutdown_.stage() == Shutdown::Stage::kKilling; }

  void Do(Shutdown::Action action) {
    using enum Shutdown::Action;
    if (action == kAskToStop || action == kAskToYield) {
      v1::ScriptCommand command;
      action == kAskToStop ? command.set_stop(true) : command.set_yield(true);
      socket_.Send(command);
    } else if (action == kSigterm && process_.IsAlive()) {
      shutdown_.OnSigtermDelivered();
      process_.Terminate();
    } else if (action == kSigkill) {
      killed_ = process_.IsAlive();
      suspended_ = killed_ && LookAtDescendants().any_suspended;
    }
  }

  void Listen(absl::Time now) {
    constexpr int kAtOnce = 500;  // So that a flood does not keep us from a kill.
    backlog_ = true;
    for (int count = 0; count < kAtOnce && saver_.pending() < kMostPendingSaves; ++count) {
      auto said = socket_.Next(now);
      backlog_ = said.has_value();
      if (!said) return;
      said->ok() ? Take(**std::move(said), now) : account_.Complain(said->status().message());
      for (v1::RankReport& report : account_.TakeReports()) Forward(std::move(report));
    }
  }

  void Take(v1::ScriptReport said, absl::Time now) {
    shutdown_.OnReport(said, now);
    if (said.has_hello()) {
      Greet(said.hello(), now);
    } else if (said.has_save()) {
      const absl::Status refusal = account_.CheckSave(*said.mutable_save());
      saver_.Save(said.save(), refusal);
    } else if (said.has_slot_bytes() && !slots_.empty()) {
      KeeperReport report;
      report.set_slot_bytes(said.slot_bytes());
      Send(report);
    } else {
      account_.Take(std::move(said), absl::Now());
    }
  }

  void Greet(const v1::ScriptReport::Hello& hello, absl::Time now) {
    account_.NoteHello();
    v1::ScriptCommand command;
    *command.mutable_start() = greeting_;
    if (hello.snapshots() && !slots_.empty()) socket_.Send(slots_);
    socket_.Send(command);
    Do(shutdown_.OnHello(hello.listens(), now));
  }

  void Forward(v1::RankReport said) {
    if (said.has_started()) said.mutable_started()->set_listens(shutdown_.listens());
    if (RankOf(start_) == 0 && (said.has_progress() || said.has_event())) saver_.Journal(said);
    KeeperReport report;
    *report.mutable_report() = std::move(said);
    Send(report);
  }

  void Answer() {
    for (const ScriptSaver::Result& result : saver_.TakeResults()) {
      if (result.saved.ok()) {
        v1::RankReport said;
        *said.mutable_saved() = *result.saved;
        Forward(std::move(said));
      }
      v1::ScriptCommand command;
      command.mutable_saved()->set_step(result.step);
      command.mutable_saved()->set_error(AsUtf8(result.saved.status().message()));
      socket_.Send(command);
    }
  }

  // Passes on what need not go at once.
  void Tick(absl::Time now) {
    tick_time_ = now + Watchdog::kPeriod;
    if (const int64_t kills = CountOomKills(oom_counter_);
        kills > std::exchange(oom_kills_, kills)) {
      oom_time_ = now;
    }
    if (const std::optional<int64_t> peak = account_.TakePeak()) {
      v1::RankReport said;
      said.set_peak_memory_bytes(*peak);
      Forward(std::move(said));
    }
    const bool spoke = account_.TakeSpoke();
    bool alive = log_->TakeHeard() || spoke;
    if (alive) quiet_until_ = absl::InfinitePast();
    KeeperReport report;
    if (!alive && !killing() && now - look_time_ >= kLookPeriod) {
      look_time_ = now;
      const TreeState before = std::exchange(tree_, LookAtDescendants());
      alive = now < quiet_until_ && tree_.cpu_ticks != before.cpu_ticks;
      report.set_suspended(tree_.any_suspended);
      if (tree_.any_suspended != before.any_suspended) Send(report);
    }
    if (!alive) return;
    report.mutable_life()->set_phase(account_.phase());
    report.mutable_life()->set_stepping(account_.stepping());
    report.mutable_life()->set_spoke(spoke);
    Send(report);
  }

  // Keeps the deadlines, and sees the tree to its end.
  void EnforceDeadlines(absl::Time now) {
    Do(shutdown_.OnTick(now));
    process_.Reap();
    if (const std::optional<int> status = process_.status()) {
      const bool by_sigterm = WIFSIGNALED(*status) && WTERMSIG(*status) == SIGTERM;
      Do(shutdown_.OnExited(by_sigterm, process_.GroupIsEmpty(), now));
    }
    if (!killing() || process_.Kill()) return;
    socket_.Drain();
    Listen(now);
    if (backlog_) return;
    Tick(now);
    SendExit(Exit(now));
    exited_ = true;
  }

  v1::RankExit Exit(absl::Time now) {
    const int status = process_.status().value_or(0);
    const std::string& tail = log_->Finish();
    v1::RankExit exit;
    exit.set_exit_code(WIFEXITED(status) ? WEXITSTATUS(status) : 0);
    exit.set_signal(WIFSIGNALED(status) ? WTERMSIG(status) : 0);
    exit.set_killed_by_agent(killed_ && exit.signal() == SIGKILL);
    exit.set_phase(account_.phase());
    exit.set_asked_to_stop(shutdown_.request() != Shutdown::Request::kNone);
    exit.set_suspended(suspended_);
    // A handler of SIGTERM may exit with 0, although the run is not over.
    if (status == 0 && !account_.failure() && (account_.finished() || !shutdown_.signalled())) {
      exit.set_finished(account_.finished().value_or(true));
      return exit;
    }
    exit.set_signalled(shutdown_.signalled());
    exit.set_last_lines(EndOfLog(tail));
    std::optional<v1::RankFailure> failure = account_.failure();
    if (!failure) failure = FailureInErrorFile(ReadFile(ErrorFileOf(start_), 1 << 20).value_or(""));
    if (!failure && exit.killed_by_agent()) {
      // Unless it is the very end, the script dealt with it.
      if (auto last = FailureInLog(tail, 0, /*lines_after=*/3))
        *exit.mutable_logged_failure() = *last;
    } else if (!failure && (exit.signal() == 0 || exit.signal() == SIGABRT)) {
      failure = FailureInLog(tail, exit.exit_code());
    }
    if (failure) {
      if (attempt_.spec().resources().ranks() == 1) failure->clear_lost_peer();
      if (greeting_.resume_folder().empty() || greeting_.has_snapshot())
        failure->clear_checkpoint_damaged();
      *exit.mutable_failure() = *failure;
    }
    // The victim may be the command, a shell's child, or a DataLoader's worker.
    const bool by_sigkill = (exit.signal() == SIGKILL && !killed_) ||
                            exit.exit_code() == 128 + SIGKILL ||
                            absl::StrContains(exit.failure().message(), "DataLoader worker (pid");
    exit.set_killed_for_memory(by_sigkill && now - oom_time_ < kOomWindow);
    return exit;
  }

  void SendExit(v1::RankExit exit) {
    KeeperReport report;
    *report.mutable_exit() = std::move(exit);
    Send(report);
  }

  // If the agent is gone, reading from it will say so.
  void Send(const KeeperReport& report) { agent_.Send(report).IgnoreError(); }

  LineChannel& agent_;
  const Signals& signals_;
  const KeeperCommand::Start start_;
  const v1::Assignment& attempt_;
  v1::ScriptCommand::Start greeting_;
  ScriptSocket socket_;
  const std::vector<int> slots_;
  ScriptAccount account_;
  ScriptSaver saver_;
  Shutdown shutdown_;
  ScriptProcess process_;
  std::optional<LogPump> log_;

  const Path oom_counter_ = OomKillCounter();
  int64_t oom_kills_ = 0;
  TreeState tree_;
  absl::Time oom_time_ = absl::InfinitePast();
  absl::Time tick_time_ = absl::InfinitePast();
  absl::Time look_time_ = absl::InfinitePast();
  absl::Time quiet_until_;

  // Lines may be waiting that the socket will not wake us for.
  bool backlog_ = false;
  // The agent is gone.
  bool orphaned_ = false;
  // The command's state when it was to be killed.
  bool killed_ = false;
  bool suspended_ = false;
  bool exited_ = false;
};

// Finds what is missing before the job waits for a slot.
absl::Status Prepare(const v1::Task& task, v1::PlanReport& report) {
  const v1::PlanRequest& request = task.prepare();
  RETURN_IF_ERROR(MakeFolder(LastingFolder(task.job_folder())));
  RETURN_IF_ERROR(FindProgram(request.spec(), WorkdirOf(request.spec(), task.job_folder()),
                              UsersEnvironment(task, OwnEnvironment()))
                      .status());
  if (request.spec().checkpoint().has_resume_from() && !request.has_previous()) {
    ASSIGN_OR_RETURN(*report.mutable_imported(), ImportScriptCheckpoint(request));
  }
  report.mutable_plan();
  return absl::OkStatus();
}

}  // namespace

int RunKeeper() {
  const Signals signals({SIGTERM, SIGINT, SIGCHLD, kFenceSignal});
  prctl(PR_SET_NAME, kKeeperName);
  LineChannel agent{Fd(kChannelFd)};
  KeeperCommand command;
  if (agent.Receive(command).value_or(LineChannel::Got::kClosed) != LineChannel::Got::kMessage)
    return 2;
  KeeperReport report;
  if (command.start().task().has_prepare()) {
    const absl::Status status = Prepare(command.start().task(), *report.mutable_planning());
    if (!status.ok()) report.mutable_planning()->set_invalid(AsUtf8(status.message()));
    agent.Send(report).IgnoreError();
    report.mutable_exit()->set_finished(true);
  } else if (absl::StatusOr<ScriptSocket> socket = ScriptSocket::Open(); socket.ok()) {
    Keeper(agent, signals, command.start(), *std::move(socket)).Run();
    return 0;
  } else {
    report.mutable_exit()->set_exit_code(1);
    report.mutable_exit()->set_last_lines(socket.status().message());
  }
  return agent.Send(report).ok() ? 0 : 1;
}

}  // namespace ballast
