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
#include "common/remote/file_tree.h"
#include "common/rpc/command_line.h"
#include "common/rpc/rpc.h"
#include "worker/agent/agent.h"
#include "worker/agent/keeper/keeper.h"
#include "worker/agent/link/network.h"
#include "worker/agent/snapshots/shard_exchange.h"
#include "worker/agent/staging/checkpoint_upload.h"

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
  std::string scratch;
  std::string scratch_size;
  std::string copy_bandwidth;
  std::string notice = "30s";
  int peer_port = 0;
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

absl::StatusOr<std::optional<int64_t>> OptionalBytes(std::string_view flag,
                                                     const std::string& text) {
  if (text.empty()) return std::nullopt;
  const absl::StatusOr<int64_t> bytes = text == "0" ? 0 : ParseBytes(text);
  RETURN_IF_ERROR(Within(flag, bytes.status()));
  return *bytes;
}

absl::StatusOr<SnapshotStore::Budget> SnapshotBudget(const std::string& flag, int64_t memory) {
  ASSIGN_OR_RETURN(const std::optional<int64_t> bytes, OptionalBytes("--snapshot-memory", flag));
  return SnapshotStore::Budget{
      .on_cpus = bytes.value_or(DefaultSnapshotBytes(memory, /*on_gpus=*/false)),
      .on_gpus = bytes.value_or(DefaultSnapshotBytes(memory, /*on_gpus=*/true))};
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

// A folder of its own in there, since it deletes what it finds.
Path ScratchRoot(const Flags& flags, const std::string& storage_id) {
  Environment all = OwnEnvironment();
  Path parent = flags.scratch;
  if (parent.empty()) {
    const Path cache =
        all["XDG_CACHE_HOME"].empty() ? Path(all["HOME"]) / ".cache" : Path(all["XDG_CACHE_HOME"]);
    parent = cache / "ballast" / "scratch";
  }
  const std::string name =
      absl::StrCat("ballast-", Sha256Of(absl::StrCat(storage_id, " ", flags.name)).substr(0, 8));
  return (std::filesystem::absolute(parent) / name).lexically_normal();
}

// Waits for the server. Nothing if a signal comes first.
absl::StatusOr<std::optional<v1::StorageInfo>> AskForStorage(ServerStore& server,
                                                             const Flags& flags,
                                                             const Signals& signals) {
  for (bool complained = false;; complained = true) {
    const absl::StatusOr<v1::StorageInfo> storage = server.Call(&ServerStore::Stub::GetStorage, {});
    if (storage.ok()) return *storage;
    if (absl::IsUnauthenticated(storage.status()) || absl::IsPermissionDenied(storage.status()) ||
        absl::IsUnimplemented(storage.status())) {
      return Invalid(flags.server, " refused this agent: ",
                     absl::IsUnimplemented(storage.status()) ? "Upgrade the server first."
                                                             : storage.status().message());
    }
    if (!complained)
      Log("No link to ", flags.server, " (", storage.status().message(), "). Trying again.");
    if (const int signal = signals.Wait(absl::Milliseconds(100)); signal != 0 && signal != SIGCHLD)
      return std::nullopt;
  }
}

absl::Status ServePeer(PeerChannel& channel, const v1::PeerRequest& request,
                       SnapshotStore& snapshots, NodeStorage& storage, const Meter& meter) {
  if (request.has_copy()) return TakeCopy(channel, request.copy(), snapshots, meter);
  if (request.has_fetch()) return ServeShard(channel, request.fetch(), snapshots, meter);
  return ServeCheckpoint(channel, request, storage, meter);
}

absl::Status Serve(const Flags& flags, const Signals& signals) {
  ASSIGN_OR_RETURN(const std::string token, ReadTokenFile(flags.token_file));
  ASSIGN_OR_RETURN(const v1::DeviceList gpus, ChooseGpus(flags.gpus));
  const absl::StatusOr<absl::Duration> stop_grace = ParseSpan(flags.stop_grace);
  RETURN_IF_ERROR(Within("--stop-grace", stop_grace.status()));
  const absl::StatusOr<absl::Duration> notice = ParseSpan(flags.notice);
  RETURN_IF_ERROR(Within("--notice", notice.status()));
  ASSIGN_OR_RETURN(const auto scratch_bytes, OptionalBytes("--scratch-size", flags.scratch_size));
  ASSIGN_OR_RETURN(const auto copy_bytes, OptionalBytes("--copy-bandwidth", flags.copy_bandwidth));
  v1::Node node;
  node.set_notice_seconds(absl::ToDoubleSeconds(*notice));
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
  ASSIGN_OR_RETURN(auto listener, Listen(node.address(), flags.peer_port));
  node.set_peer_port(listener.second);

  ServerStore server(channel, token);
  ASSIGN_OR_RETURN(const std::optional<v1::StorageInfo> info,
                   AskForStorage(server, flags, signals));
  if (!info) return absl::OkStatus();
  // Uploads get a connection of their own, so that no heartbeat queues behind them.
  ASSIGN_OR_RETURN(const auto link_channel, OpenChannel(flags.server, flags.trust));
  ScratchSpace scratch(ScratchRoot(flags, info->id()), scratch_bytes);
  NodeStorage storage(*info, server, scratch);
  node.set_storage_access(storage.access());
  if (!storage.why().empty()) Log("Its files go through the server, since ", storage.why(), ".");

  ServerLink link(link_channel, flags.server, token, node, flags.ready_file);
  Background background;
  PeerServer peers(std::move(listener.first), background,
                   [&](PeerChannel& peer, const v1::PeerRequest& request, const Meter& meter) {
                     return ServePeer(peer, request, snapshots, storage, meter);
                   });
  const int shares = std::max(1, node.gpus_size());
  v1::ExportCommand access;
  access.set_server(flags.server);
  access.set_token(token);
  access.set_ca_file(flags.trust.ca_file);
  access.set_insecure(flags.trust.insecure);
  absl::Status status =
      Agent(flags.name,
            {.link = link,
             .launcher = launcher,
             .snapshots = snapshots,
             .storage = storage,
             .peers = peers,
             .background = background,
             .address = node.address(),
             .slot_memory_bytes = node.memory_bytes() / std::max(1, flags.cpu_slots),
             .gpu_host_memory_bytes = OffloadBytes(node.memory_bytes()) / shares,
             .gpu_host_cores = DefaultCpuSlots() / shares,
             .cores = std::min(UsableCores(), flags.cpu_slots),
             .oom_kill_counter = OomKillCounter(),
             .allows_commands = flags.allow_commands,
             .stop_grace = *stop_grace,
             .notice = *notice,
             .copy_bytes_per_second = copy_bytes},
            std::move(access))
          .Run(signals);
  background.Stop(status.ok() ? 0 : 1);
  return status;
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
  app.add_option("--scratch", flags.scratch,
                 "A folder on this node's own disk. Default: ~/.cache/ballast/scratch")
      ->type_name("DIR");
  app.add_option(
      "--scratch-size", flags.scratch_size,
      "The most that it keeps there, such as 500GiB. Default: nine tenths of what is free");
  app.add_option("--peer-port", flags.peer_port, "Where other agents reach it. Default: a free one")
      ->check(CLI::Range(0, 65535));
  app.add_option(
      "--copy-bandwidth", flags.copy_bandwidth,
      "Bytes a second for a job's copies of snapshots, such as 1GiB, or 0. Default: no limit");
  app.add_option("--notice", flags.notice, "How long this machine lasts after a SIGTERM")
      ->capture_default_str();
  return RunService(app, argc, argv, [&] { return Serve(flags, signals); });
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) { return ballast::Guard(ballast::Main, argc, argv); }
