#include "common/checkpoint/finite.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "common/base/status.h"

namespace ballast {

absl::Status CheckFinite(std::string_view name, std::span<const char> floats) {
  constexpr uint32_t kExponent = 0x7f800000;
  // With no early exit, so that the compiler vectorises it.
  uint32_t found = 0;
  for (size_t index = 0; index < floats.size() / sizeof(float); ++index) {
    uint32_t bits = 0;
    std::memcpy(&bits, &floats[index * sizeof bits], sizeof bits);
    found |= static_cast<uint32_t>((bits & kExponent) == kExponent);
  }
  return found == 0 ? absl::OkStatus() : absl::AbortedError(absl::StrCat(name, " is not finite"));
}

absl::Status CheckShardIsFinite(std::span<const char> shard) {
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, shard.data(), sizeof header_bytes);
  const auto text = shard.subspan(sizeof header_bytes, header_bytes);
  const auto data = shard.subspan(sizeof header_bytes + header_bytes);
  const auto header = nlohmann::json::parse(text.begin(), text.end());
  for (const auto& [name, tensor] : header.items()) {
    if (tensor.value("dtype", "") != "F32") continue;
    const auto [begin, end] = tensor.at("data_offsets").get<std::pair<size_t, size_t>>();
    RETURN_IF_ERROR(CheckFinite(name, data.subspan(begin, end - begin)));
  }
  return absl::OkStatus();
}

}  // namespace ballast
