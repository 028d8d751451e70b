#include "common/machine/cards.h"

#include <array>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"
#include "common/base/suggest.h"
#include "common/base/units.h"

namespace ballast {
namespace {

struct Card {
  std::string_view name;
  // What CUDA finds on it, which is less than its name says.
  int64_t mebibytes;
  int compute_capability;
};

constexpr auto kCards = std::to_array<Card>({
    {"rtx3060", 12'040, 86},   {"rtx3090", 24'250, 86}, {"rtx4070", 12'000, 89},
    {"rtx4080", 16'070, 89},   {"rtx4090", 24'210, 89}, {"rtx5080", 15'830, 120},
    {"rtx5090", 32'100, 120},  {"t4", 15'090, 75},      {"l4", 22'560, 89},
    {"a10", 22'590, 86},       {"a10g", 22'590, 86},    {"l40s", 45'460, 89},
    {"a6000", 48'670, 86},     {"v100", 16'140, 70},    {"v100-32gb", 32'490, 70},
    {"a100-40gb", 40'440, 80}, {"a100", 81'150, 80},    {"a100-80gb", 81'150, 80},
    {"h100", 81'090, 90},      {"h200", 143'160, 90},   {"b200", 182'630, 100},
});

std::string Plain(std::string_view name) {
  return absl::StrReplaceAll(absl::AsciiStrToLower(name), {{"nvidia", ""},
                                                           {"geforce", ""},
                                                           {"tesla", ""},
                                                           {"rtx", ""},
                                                           {" ", ""},
                                                           {"-", ""},
                                                           {"_", ""}});
}

}  // namespace

absl::StatusOr<v1::Gpu> FindCard(std::string_view name) {
  v1::Gpu gpu;
  std::vector<std::string> names;
  for (const Card& card : kCards) {
    names.emplace_back(card.name);
    if (Plain(card.name) != Plain(name)) continue;
    gpu.set_name(card.name);
    gpu.set_memory_bytes(card.mebibytes << 20);
    gpu.set_compute_capability(card.compute_capability);
    return gpu;
  }
  const absl::StatusOr<int64_t> bytes = ParseBytes(name);
  if (!bytes.ok()) {
    return Invalid("\"", name, "\" is neither a known card nor a size such as 24GiB. ",
                   Suggest(name, names));
  }
  gpu.set_name("card of " + FormatBytes(*bytes));
  gpu.set_memory_bytes(*bytes);
  gpu.set_compute_capability(89);
  return gpu;
}

}  // namespace ballast
