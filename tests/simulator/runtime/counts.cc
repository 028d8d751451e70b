#include "tests/simulator/runtime/counts.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <format>
#include <fstream>
#include <map>
#include <mutex>
#include <utility>

namespace ballast::simulator {
namespace {

struct Total {
  Cost cost = {.launches = 0};
  // At the card's published rates, with no gap between launches.
  double seconds = 0;
};

std::mutex mutex;

std::map<std::string, Total>& Totals() {
  static auto& totals = *new std::map<std::string, Total>;
  return totals;
}

}  // namespace

void Count(const std::string& name, const Cost& cost, const Card& card) {
  if (TheMachine().counts.empty()) return;
  const std::scoped_lock lock(mutex);
  Total& total = Totals()[name];
  total.cost.kind = cost.kind;
  total.cost.launches += cost.launches;
  total.cost.bytes += cost.bytes;
  total.cost.flops += cost.flops;
  total.cost.unordered |= cost.unordered;
  const bool crosses = cost.kind == Cost::Kind::kTransfer;
  total.seconds +=
      std::max(cost.flops / (cost.in_16_bits ? card.half_flops : card.float_flops),
               cost.bytes / (crosses ? card.link_bytes_per_second : card.memory_bytes_per_second));
}

void CountWait() {
  if (TheMachine().counts.empty()) return;
  const std::scoped_lock lock(mutex);
  constexpr std::array kKinds = {"other", "matmul", "attention", "transfer", "pinning"};
  std::string work;
  for (const auto& [name, total] : std::exchange(Totals(), {})) {
    const Cost& cost = total.cost;
    work += std::format(R"({}{{"name": "{}", "kind": "{}", "launches": {}, "bytes": {}, )"
                        R"("flops": {}, "seconds": {}, "unordered": {}}})",
                        work.empty() ? "" : ", ", name, kKinds.at(static_cast<size_t>(cost.kind)),
                        cost.launches, cost.bytes, cost.flops, total.seconds, cost.unordered);
  }
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::ofstream(TheMachine().counts / std::format("{}.jsonl", getpid()), std::ios::app)
      << std::format("{{\"time\": {:.6f}, \"work\": [{}]}}\n", now.count(), work);
}

}  // namespace ballast::simulator
