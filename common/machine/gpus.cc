#include "common/machine/gpus.h"

#include <dlfcn.h>
#include <unistd.h>

#include <functional>
#include <future>

#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"

namespace ballast {
namespace {

absl::StatusOr<v1::DeviceList> AskTrainer(std::vector<std::string> words) {
  words.insert(words.begin(), TrainerProgram());
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  ASSIGN_OR_RETURN(const pid_t pid, Spawn({.arguments = std::move(words),
                                           .descriptors = {{kChannelFd, ends.second.get()}}}));
  ends.second = Fd();
  v1::DeviceList list;
  const absl::Status received = ends.first.Receive(list).status();
  if (const int status = WaitFor(pid); status != 0) {
    return absl::InternalError(absl::StrCat("ballast-trainer ", DescribeExit(status)));
  }
  RETURN_IF_ERROR(received);
  return list;
}

}  // namespace

v1::DeviceList FindGpus() {
  v1::DeviceList none;
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) {
    if (Exists("/dev/nvidiactl")) {
      none.add_problems(
          "There is an NVIDIA device, but the driver's libcuda.so.1 is not to be found. Put the "
          "driver's folder on LD_LIBRARY_PATH.");
    }
    return none;
  }
  dlclose(driver);
  absl::StatusOr<v1::DeviceList> found = AskTrainer({"devices"});
  if (found.ok()) return *std::move(found);
  none.add_problems(absl::StrCat("The GPUs cannot be listed: ", found.status().message(),
                                 ". Check them with nvidia-smi."));
  return none;
}

v1::DeviceList TryGpus(const v1::DeviceList& found) {
  // A process for each, since a card that fails spoils its whole process.
  std::vector<std::future<absl::StatusOr<v1::DeviceList>>> trials;
  for (const v1::Gpu& gpu : found.gpus()) {
    trials.push_back(std::async(std::launch::async, AskTrainer,
                                std::vector<std::string>{"try-device", absl::StrCat(gpu.index())}));
  }
  v1::DeviceList tried = found;
  tried.clear_gpus();
  for (size_t i = 0; const v1::Gpu& gpu : found.gpus()) {
    const absl::StatusOr<v1::DeviceList> trial = trials[i++].get();
    if (trial.ok() && trial->problems().empty()) {
      *tried.add_gpus() = gpu;
      continue;
    }
    tried.add_problems(absl::StrCat(
        "GPU ", gpu.index(), " (", gpu.name(), ") ",
        trial.ok() ? trial->problems(0)
                   : absl::StrCat("did not get through a trial: ", trial.status().message(),
                                  ". Check it with nvidia-smi, then restart the agent.")));
  }
  return tried;
}

}  // namespace ballast
