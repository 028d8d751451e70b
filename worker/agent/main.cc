// ballast-agent: offers a node's GPUs and CPU slots, and starts and watches ranks.
#include <unistd.h>

#include <array>
#include <climits>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/log.h"
#include "common/base/units.h"
#include "common/machine/gpus.h"
#include "common/machine/machine.h"
#include "common/rpc/command_line.h"
#include "common/rpc/rpc.h"
#include "worker/agent/agent.h"
#include "worker/agent/keeper/keeper.h"
#include "worker/agent/link/network.h"

namespace ballast {
namespace {

struct Flags {
  std::string server;
  std::string token_file;
  std::string name;
  Trust trust;
  std::string ready_file;
  std::string address;
  std::string gpus = "all";
  int cpu_slots = DefaultCpuSlots();
  std::string snapshot_memory;
  bool allow_commands = false;
  std::string stop_grace = "30s";
};

absl::StatusOr<v1::DeviceList> ChooseGpus(const std::string& choice) {
  if (choice == "none") return v1::DeviceList();
  const v1::DeviceList found = FindGpus();
  // With no GPU to choose among, the problems say why.
  if (choice == "all" || (found.gpus().empty() && !found.problems().empty())) return TryGpus(found);
  v1::DeviceList chosen;
  std::set<int> seen;
  for (const std::string_view word : absl::StrSplit(choice, ',')) {
    int index = 0;
    if (!absl::SimpleAtoi(word, &index) || index < 0 || index >= found.gpus_size()) {
      return Invalid("--gpus names \"", word, "\", but this node has ",
                     Count(found.gpus_size(), "GPU"), ". Use all, none, or numbers from 0.");
    }
    if (seen.insert(index).second) *chosen.add_gpus() = found.gpus(index);
  }
  return TryGpus(chosen);
}

absl::StatusOr<SnapshotStore::Budget> SnapshotBudget(const std::string& flag, int64_t memory) {
  if (flag.empty()) {
    return SnapshotStore::Budget{.on_cpus = DefaultSnapshotBytes(memory, /*on_gpus=*/false),
                                 .on_gpus = DefaultSnapshotBytes(memory, /*on_gpus=*/true)};
  }
  const absl::StatusOr<int64_t> bytes = flag == "0" ? 0 : ParseBytes(flag);
  RETURN_IF_ERROR(Within("--snapshot-memory", bytes.status()));
  return SnapshotStore::Budget{.on_cpus = *bytes, .on_gpus = *bytes};
}

// For ranks and commands to inherit. Otherwise NCCL chooses, by its nccl.conf or the fastest
// network, which need not be the one that reaches the server.
void ConfineNccl(const Flags& flags, const std::string& address) {
  const std::string name = InterfaceOf(address);
  if (name.empty() || (flags.address.empty() && !IsLoopback(address))) return;
  setenv("NCCL_SOCKET_IFNAME", ("=" + name).c_str(), /*replace=*/0);
}

absl::StatusOr<std::string> ChooseAddress(const Flags& flags) {
  const std::string server = HostOf(flags.server);
  absl::StatusOr<std::string> address = flags.address;
  if (flags.address.empty()) address = IsLoopback(server) ? "127.0.0.1" : AddressTowards(server);
  const absl::Status usable = address.ok() ? Listen(*address).status() : address.status();
  if (usable.ok()) return address;
  // A name that does not resolve yet may at the next start, so this is no refusal.
  return absl::UnavailableError(absl::StrCat("Ranks need an address to listen on (",
                                             usable.message(), "). Check --server and --address."));
}

absl::Status Serve(const Flags& flags, const Signals& signals) {
  ASSIGN_OR_RETURN(const std::string token, ReadTokenFile(flags.token_file));
  ASSIGN_OR_RETURN(const v1::DeviceList gpus, ChooseGpus(flags.gpus));
  const absl::StatusOr<absl::Duration> stop_grace = ParseSpan(flags.stop_grace);
  RETURN_IF_ERROR(Within("--stop-grace", stop_grace.status()));
  v1::Node node;
  node.set_allows_commands(flags.allow_commands);
  node.set_name(flags.name);
  ASSIGN_OR_RETURN(*node.mutable_address(), ChooseAddress(flags));
  node.set_cpu_slots(flags.cpu_slots);
  *node.mutable_gpus() = gpus.gpus();
  *node.mutable_gpu_problems() = gpus.problems();
  node.set_memory_bytes(MachineMemoryBytes());
  Log(flags.name, " offers ", Count(node.gpus_size(), "GPU"), " and ",
      Count(flags.cpu_slots, "CPU slot"), ".");
  for (const std::string& problem : gpus.problems()) Log(problem);
  ConfineNccl(flags, node.address());
  ASSIGN_OR_RETURN(const SnapshotStore::Budget budget,
                   SnapshotBudget(flags.snapshot_memory, node.memory_bytes()));
  SnapshotStore snapshots(budget);
  Launcher launcher;
  ASSIGN_OR_RETURN(const auto channel, OpenChannel(flags.server, flags.trust));
  ServerLink link(channel, flags.server, token, node, flags.ready_file);
  return Agent({.link = link,
                .launcher = launcher,
                .snapshots = snapshots,
                .address = node.address(),
                .slot_memory_bytes = node.memory_bytes() / std::max(1, flags.cpu_slots),
                .oom_kill_counter = OomKillCounter(),
                .allows_commands = flags.allow_commands,
                .stop_grace = *stop_grace})
      .Run(signals);
}

int Main(int argc, char** argv) {
  if (std::string_view(argv[0]) == kKeeperName) return RunKeeper();
  const Signals signals({SIGTERM, SIGINT, SIGCHLD});
  Flags flags;
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  flags.name = host.data();
  CLI::App app("Offers this node's GPUs and CPU slots to a Ballast server, and runs its ranks.");
  app.add_option("--server", flags.server, "The server's gRPC HOST:PORT")->required();
  app.add_option("--token-file", flags.token_file, "A file with an agent's token")->required();
  app.add_option("--name", flags.name, "This node's name")->capture_default_str();
  app.add_option("--address", flags.address,
                 "Where ranks listen for each other. Default: the one that reaches the server");
  CLI::Option* ca = app.add_option("--ca-file", flags.trust.ca_file,
                                   "PEM, to check the server's certificate with");
  app.add_flag("--insecure", flags.trust.insecure, "No TLS, although the server is not on loopback")
      ->excludes(ca);
  app.add_option("--ready-file", flags.ready_file, "Exists while the agent is connected");
  app.add_option("--gpus", flags.gpus, "all, none, or numbers such as 0,2")->capture_default_str();
  app.add_option("--cpu-slots", flags.cpu_slots, "How many CPU ranks may run at once")
      ->check(CLI::Range(0, 65536))
      ->capture_default_str();
  app.add_option("--snapshot-memory", flags.snapshot_memory,
                 "For all jobs' snapshots, such as 64GiB, or 0. Default: fitted to the memory");
  app.add_flag("--allow-commands", flags.allow_commands,
               "Runs jobs that have a command: any submitter's code, as this user");
  app.add_option("--stop-grace", flags.stop_grace, "From a command's SIGTERM to its SIGKILL")
      ->capture_default_str();
  return RunService(app, argc, argv, [&] { return Serve(flags, signals); });
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) { return ballast::Guard(ballast::Main, argc, argv); }
