#include "client/cli/supervisor.h"

#include <sys/wait.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "client/cli/client.h"
#include "client/cli/output.h"
#include "common/base/log.h"
#include "common/base/units.h"
#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"
#include "common/rpc/rpc.h"
#include "common/storage/object_store.h"

namespace ballast {
namespace {

// A child that keeps dying is started at most this often.
constexpr absl::Duration kRestartInterval = absl::Seconds(1);
// The statuses with which a child says that its flags or files are wrong.
bool IsRefusal(int status) { return WIFEXITED(status) && WEXITSTATUS(status) == 2; }

// As under nohup. A blocked signal arrives even so.
bool IsIgnored(int signal) {
  struct sigaction action{};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

class Supervisor {
 public:
  Supervisor(const Home& home, const UpOptions& options, absl::Duration idle_timeout)
      : home_(home),
        options_(options),
        idle_timeout_(idle_timeout),
        storage_(options.storage.empty() ? home.storage()
                 : IsS3(options.storage) ? Path(options.storage)
                                         : std::filesystem::absolute(options.storage)) {}

  absl::Status Run() {
    const absl::Cleanup stop = [&] {
      unlink(home_.endpoint().c_str());
      for (const pid_t pid : {agent_.pid, server_.pid}) {
        if (pid == 0) continue;
        kill(pid, SIGTERM);
        WaitFor(pid);
      }
    };
    RETURN_IF_ERROR(StartFirstServer());
    while (!leaving_ || agent_.pid != 0) {
      RETURN_IF_ERROR(Revive());
      Observe();
      const int signal = signals_.Wait(published_ ? absl::Seconds(1) : absl::Milliseconds(20));
      // A closing terminal may hang up twice, and that is no request to skip the saves.
      const bool hangup = signal == SIGHUP && !leaving_ && !IsIgnored(SIGHUP);
      if (hangup || signal == SIGTERM || signal == SIGINT) Leave();
      Reap(server_, "server");
      Reap(agent_, "agent");
    }
    return absl::OkStatus();
  }

 private:
  struct Child {
    pid_t pid = 0;
    absl::Time started = absl::InfinitePast();
    int last_status = 0;
  };

  absl::Status StartFirstServer() {
    const auto start = [&](int port, int http_port) {
      addresses_.set_grpc_address(absl::StrCat("127.0.0.1:", options_.port.value_or(port)));
      addresses_.set_http_address(
          absl::StrCat("127.0.0.1:", options_.http_port.value_or(http_port)));
      return StartServer();
    };
    absl::Status status = start(kDefaultGrpcPort, kDefaultHttpPort);
    if (!status.ok() && !IsRefusal(server_.last_status) && !(options_.port && options_.http_port)) {
      Log("Trying free ports instead.");
      status = start(0, 0);
    }
    RETURN_IF_ERROR(status);
    ASSIGN_OR_RETURN(const std::string token, ReadTokenFile(home_.token()));
    client_.emplace(addresses_.grpc_address(), token);
    return absl::OkStatus();
  }

  absl::Status StartServer() {
    ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
    Command command{.arguments = {SiblingProgram("ballast-server"), "--database", home_.database(),
                                  "--storage", storage_, "--listen", addresses_.grpc_address(),
                                  "--http", addresses_.http_address(), "--token-file",
                                  home_.token(), "--cache-size", options_.cache_size,
                                  "--submitters-trackers", "--ready-fd", absl::StrCat(kChannelFd)},
                    .descriptors = {{kChannelFd, ends.second.get()}}};
    for (const std::string& host : options_.notify_hosts)
      command.arguments.push_back("--notify-host=" + host);
    RETURN_IF_ERROR(Start(server_, command));
    ends.second = Fd();
    v1::Server ready;
    ASSIGN_OR_RETURN(const LineChannel::Got got, ends.first.Receive(ready));
    if (got == LineChannel::Got::kMessage) {
      addresses_ = ready;
      return absl::OkStatus();
    }
    server_.last_status = WaitFor(std::exchange(server_.pid, 0));
    return absl::UnavailableError(
        absl::StrCat("The server ", DescribeExit(server_.last_status), "."));
  }

  absl::Status Start(Child& child, Command command) {
    // Ctrl-C must reach us alone, so that the server outlasts the agent's last report.
    command.own_session = true;
    child.started = SteadyNow();
    published_ = false;
    ASSIGN_OR_RETURN(child.pid, Spawn(command));
    return absl::OkStatus();
  }

  absl::Status Revive() {
    const auto due = [](const Child& child) {
      return child.pid == 0 && SteadyNow() - child.started >= kRestartInterval;
    };
    if (due(server_)) {
      if (const absl::Status status = StartServer(); !status.ok()) Log(status.message());
    }
    if (leaving_ || !due(agent_)) return absl::OkStatus();
    if (!announced_ && agent_.last_status != 0) {
      return absl::UnavailableError("The agent cannot start.");
    }
    Command command{.arguments = {SiblingProgram("ballast-agent"), "--server",
                                  addresses_.grpc_address(), "--token-file", home_.token(),
                                  "--allow-commands"}};
    if (options_.cpu_slots)
      command.arguments.push_back(absl::StrCat("--cpu-slots=", *options_.cpu_slots));
    if (!options_.snapshot_memory.empty()) {
      command.arguments.push_back("--snapshot-memory=" + options_.snapshot_memory);
    }
    return Start(agent_, command);
  }

  // Publishes the endpoint once both are up, and leaves when idle.
  void Observe() {
    if (leaving_ || server_.pid == 0 || agent_.pid == 0 || !client_) return;
    const absl::StatusOr<v1::Server> server = client_->Probe();
    if (!server.ok()) return;
    if (absl::Seconds(server->idle_seconds()) >= idle_timeout_) {
      // A command that comes now should wait and start afresh.
      unlink(home_.endpoint().c_str());
      Leave();
      return;
    }
    if (published_ || server->connected_nodes() == 0) return;
    const nlohmann::json endpoint = {{"grpc", addresses_.grpc_address()},
                                     {"http", addresses_.http_address()},
                                     {"server_pid", server_.pid},
                                     {"agent_pid", agent_.pid}};
    published_ = PublishFile(home_.endpoint(), endpoint.dump(2) + "\n").ok();
    if (!std::exchange(announced_, true)) Log("Ballast is up. SIGTERM or `ballast down` stops it.");
  }

  void Leave() {
    if (std::exchange(leaving_, true)) Log("Not waiting for jobs to save.");
    if (agent_.pid != 0) kill(agent_.pid, SIGTERM);
  }

  void Reap(Child& child, std::string_view name) {
    if (child.pid == 0 || waitpid(child.pid, &child.last_status, WNOHANG) != child.pid) return;
    child.pid = 0;
    published_ = false;
    if (!leaving_) Log("The ", name, " ", DescribeExit(child.last_status), ". Starting it again.");
  }

  const Signals signals_{SIGTERM, SIGINT, SIGHUP, SIGCHLD};
  const Home& home_;
  const UpOptions& options_;
  absl::Duration idle_timeout_;
  Path storage_;
  v1::Server addresses_;
  std::optional<Client> client_;
  Child server_;
  Child agent_;
  bool published_ = false;
  bool announced_ = false;
  bool leaving_ = false;
};

}  // namespace

absl::Status Up(const Home& home, const UpOptions& options) {
  absl::Duration idle_timeout = absl::InfiniteDuration();
  if (!options.idle_timeout.empty()) {
    ASSIGN_OR_RETURN(idle_timeout, ParseSpan(options.idle_timeout));
  }
  Supervisor supervisor(home, options, idle_timeout);
  RETURN_IF_ERROR(home.Make());
  absl::StatusOr<File> lock = LockFile(home.lock());
  if (absl::IsAlreadyExists(lock.status())) {
    return Invalid("Ballast is already up in ", home.folder.native(), ". `ballast down` stops it.");
  }
  RETURN_IF_ERROR(lock.status());
  if (ftruncate(lock->fd(), 0) != 0) return Errno(home.lock().native());
  // It would otherwise pin, and fail with, whatever folder it was started in.
  if (chdir("/") != 0) return Errno("/");
  unlink(home.endpoint().c_str());
  RETURN_IF_ERROR(lock->Write(absl::StrCat(getpid(), "\n")));
  const absl::Cleanup forget_pid = [&] { std::ignore = ftruncate(lock->fd(), 0); };
  std::signal(SIGPIPE, SIG_IGN);
  return supervisor.Run();
}

absl::Status Down(const Home& home) {
  bool signalled = false;
  while (IsLocked(home.lock())) {
    pid_t pid = 0;
    if (!signalled && absl::SimpleAtoi(ReadFile(home.lock(), 32).value_or(""), &pid) && pid > 0) {
      if (kill(pid, SIGTERM) != 0) return Errno("ballast up");
      signalled = true;
    }
    absl::SleepFor(absl::Milliseconds(20));
  }
  Print(signalled ? "Ballast is down. Unfinished jobs are saved, and go on when it next starts."
                  : "Ballast is not running.");
  return absl::OkStatus();
}

}  // namespace ballast
