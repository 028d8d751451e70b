#include "worker/agent/keeper/environment.h"

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/units.h"
#include "common/job/command_job.h"
#include "common/job/spec.h"
#include "worker/agent/keeper/python_hook.h"

namespace ballast {
namespace {

// The agent numbers its GPUs within its own CUDA_VISIBLE_DEVICES.
std::string VisibleGpus(const v1::Task& task, const Environment& inherited) {
  std::vector<std::string> agents;
  if (const auto found = inherited.find("CUDA_VISIBLE_DEVICES"); found != inherited.end()) {
    agents = absl::StrSplit(found->second, ',');
  }
  std::vector<std::string_view> visible;
  for (std::string_view device : task.devices()) {
    size_t index = 0;
    if (!absl::ConsumePrefix(&device, "cuda:") || !absl::SimpleAtoi(device, &index)) continue;
    visible.push_back(index < agents.size() ? absl::StripAsciiWhitespace(agents[index]) : device);
  }
  return absl::StrJoin(visible, ",");
}

}  // namespace

Path ErrorFileOf(const v1::KeeperCommand::Start& start) {
  return Path(start.task().train().folder()) / absl::StrCat("rank-", RankOf(start), ".error.json");
}

Environment UsersEnvironment(const v1::Task& task, const Environment& agents) {
  return WithoutDev(task.has_environment() ? FromProto(task.environment()) : agents);
}

Environment EnvironmentOf(const v1::KeeperCommand::Start& start, const Environment& agents,
                          const std::string& socket) {
  const v1::Task& task = start.task();
  const v1::Assignment& attempt = task.train();
  const v1::JobSpec& spec = attempt.spec();
  const std::string gpus = VisibleGpus(task, agents);
  Environment all = UsersEnvironment(task, agents);
  if (const auto network = agents.find("NCCL_SOCKET_IFNAME"); network != agents.end()) {
    all.insert(*network);
  }
  std::erase_if(all, [](const auto& entry) {
    return entry.first.starts_with("BALLAST_") || entry.first == "GRPC_VERBOSITY";
  });
  const auto set = [&](const char* name, const auto& value) { all[name] = absl::StrCat(value); };

  all.try_emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  all.try_emplace("PYTHONUNBUFFERED", "1");  // As torchrun's `python -u`.
  if (!start.interface().empty()) all.try_emplace("GLOO_SOCKET_IFNAME", start.interface());
  set("OMP_NUM_THREADS", spec.resources().threads_per_rank());
  set("PWD", WorkdirOf(spec, task.job_folder()).native());
  for (const auto& [name, value] : spec.env()) all[name] = value;
  std::string& python_path = all["PYTHONPATH"];
  python_path = absl::StrCat(PythonHookFolder(attempt.folder()).native(),
                             python_path.empty() ? "" : ":", python_path);

  set("RANK", RankOf(start));
  set("LOCAL_RANK", start.local_rank());
  set("GROUP_RANK", task.node_rank());
  set("ROLE_RANK", RankOf(start));
  set("ROLE_NAME", "default");
  set("WORLD_SIZE", spec.resources().ranks());
  set("LOCAL_WORLD_SIZE", task.devices_size());
  set("GROUP_WORLD_SIZE", task.nodes());
  set("ROLE_WORLD_SIZE", spec.resources().ranks());
  set("MASTER_ADDR", task.rendezvous_address());
  set("MASTER_PORT", task.rendezvous_port());
  set("TORCHELASTIC_RESTART_COUNT", attempt.attempt() - 1);
  set("TORCHELASTIC_MAX_RESTARTS", spec.recovery().max_restarts());
  set("TORCHELASTIC_RUN_ID", attempt.job_id());
  set("TORCHELASTIC_USE_AGENT_STORE", "False");  // So rank 0 serves the store.
  set("TORCHELASTIC_ERROR_FILE", ErrorFileOf(start).native());
  set("CUDA_VISIBLE_DEVICES", gpus);
  set("BALLAST_SOCKET", socket);
  set("BALLAST_JOB_ID", attempt.job_id());
  set("BALLAST_ATTEMPT", attempt.attempt());
  set("BALLAST_LASTING_FOLDER", LastingFolder(task.job_folder()).native());
  return all;
}

v1::ScriptCommand::Start GreetingOf(const v1::KeeperCommand::Start& start) {
  const v1::Assignment& attempt = start.task().train();
  const v1::JobSpec& spec = attempt.spec();
  v1::ScriptCommand::Start greeting;
  greeting.set_version(kScriptProtocolVersion);
  greeting.set_job_id(attempt.job_id());
  greeting.set_attempt(attempt.attempt());
  const bool on_cpu = start.task().devices(start.local_rank()) == "cpu";
  greeting.set_device(on_cpu ? "cpu" : absl::StrCat("cuda:", start.local_rank()));
  *greeting.mutable_training() = spec.training();
  *greeting.mutable_loss_scale() = spec.loss_scale();
  *greeting.mutable_checkpoint() = spec.checkpoint();
  const absl::Duration every = ParseSpan(spec.checkpoint().every()).value_or(absl::ZeroDuration());
  greeting.mutable_checkpoint()->set_every(absl::StrFormat("%.15gs", absl::ToDoubleSeconds(every)));
  *greeting.mutable_recovery() = spec.recovery();
  greeting.set_max_micro_batch_size(attempt.layout().micro_batch_size());
  greeting.set_memory_limit_bytes(MemoryLimitBytes(spec));
  greeting.set_lasting_folder(LastingFolder(start.task().job_folder()));
  greeting.set_attempt_folder(attempt.folder());
  if (attempt.has_snapshot()) {
    *greeting.mutable_snapshot() = attempt.snapshot();
  } else {
    greeting.set_resume_folder(attempt.checkpoint());
  }
  if (!attempt.restore_folder().empty()) greeting.set_resume_folder(attempt.restore_folder());
  greeting.set_checkpoint_step(attempt.checkpoint_step());
  greeting.set_unsaved_seconds(attempt.unsaved_seconds());
  *greeting.mutable_batches_to_skip() = attempt.batches_to_skip();
  return greeting;
}

}  // namespace ballast
