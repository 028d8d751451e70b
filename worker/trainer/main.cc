// ballast-trainer: the trainer with no Python. The other programs run it.
#include <unistd.h>

#include <iostream>
#include <string>
#include <vector>

#include "ballast/v1/rank.pb.h"
#include "common/base/version.h"
#include "common/ipc/line_channel.h"
#include "worker/trainer/checkpoint/export.h"
#include "worker/trainer/device/cuda.h"
#include "worker/trainer/engine/rank.h"
#include "worker/trainer/warm_parent.h"

namespace {

// A stuck card must not keep its node from joining.
constexpr unsigned kDeviceDeadlineSeconds = 120;

int Run(const std::vector<std::string>& words) {
  const std::string command = words.empty() ? "" : words.front();
  if (command == "ranks") {
    if (!ballast::ForkRanks()) return 0;
    ballast::RunRank({});
  }
  if (command == "devices" || (command == "try-device" && words.size() == 2)) {
    alarm(kDeviceDeadlineSeconds);
    ballast::v1::DeviceList list;
    if (command == "devices") {
      list = ballast::ListGpus();
    } else if (const std::string problem = ballast::TryGpu(std::stoi(words[1])); !problem.empty()) {
      list.add_problems(problem);
    }
    return ballast::LineChannel(ballast::Fd(ballast::kChannelFd)).Send(list).ok() ? 0 : 1;
  }
  if (command == "export" && words.size() == 5) return ballast::RunExport(words, {});
  std::cerr << "ballast-trainer is run by `ballast` and ballast-agent, as one of:\n"
               "  ranks\n  devices\n  try-device N\n  export CHECKPOINT FOLDER auto|fp32|bf16|fp16 "
               "plain|merged|quantized|original\n";
  return 2;
}

}  // namespace

int main(int argc, char** argv) {
  if (ballast::AnswerVersion(argc, argv)) return 0;
  try {
    return Run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
