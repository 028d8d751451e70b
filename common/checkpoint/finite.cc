#include "common/checkpoint/finite.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "common/base/status.h"

namespace ballast {
namespace {

// An infinity or a NaN has every bit of its exponent set.
template <typename Bits>
absl::Status CheckExponents(std::string_view name, std::span<const char> numbers, Bits exponent) {
  // With no early exit, so that the compiler vectorises it.
  Bits found = 0;
  for (size_t index = 0; index < numbers.size() / sizeof(Bits); ++index) {
    Bits bits = 0;
    std::memcpy(&bits, &numbers[index * sizeof bits], sizeof bits);
    found |= static_cast<Bits>((bits & exponent) == exponent);
  }
  return found == 0 ? absl::OkStatus() : absl::AbortedError(absl::StrCat(name, " is not finite"));
}

}  // namespace

absl::Status CheckFinite(std::string_view name, std::span<const char> floats) {
  return CheckExponents<uint32_t>(name, floats, 0x7f800000);
}

absl::Status CheckShardIsFinite(std::span<const char> shard) try {
  absl::Status malformed = absl::DataLossError("the snapshot is no safetensors file");
  uint64_t header_bytes = 0;
  if (shard.size() < sizeof header_bytes) return malformed;
  std::memcpy(&header_bytes, shard.data(), sizeof header_bytes);
  if (header_bytes > shard.size() - sizeof header_bytes) return malformed;
  const auto text = shard.subspan(sizeof header_bytes, header_bytes);
  const auto data = shard.subspan(sizeof header_bytes + header_bytes);
  const auto header = nlohmann::json::parse(text.begin(), text.end());
  for (const auto& [name, tensor] : header.items()) {
    if (name == "__metadata__") continue;
    const auto [begin, end] = tensor.at("data_offsets").get<std::pair<size_t, size_t>>();
    if (begin > end || end > data.size()) return malformed;
    const auto numbers = data.subspan(begin, end - begin);
    const std::string type = tensor.at("dtype");
    if (type == "F32") RETURN_IF_ERROR(CheckFinite(name, numbers));
    if (type == "F16") RETURN_IF_ERROR(CheckExponents<uint16_t>(name, numbers, 0x7c00));
    if (type == "BF16") RETURN_IF_ERROR(CheckExponents<uint16_t>(name, numbers, 0x7f80));
    if (type == "F64") RETURN_IF_ERROR(CheckExponents<uint64_t>(name, numbers, 0x7ffULL << 52));
  }
  return absl::OkStatus();
} catch (const nlohmann::json::exception& error) {
  return absl::DataLossError(absl::StrCat("the snapshot's header is wrong: ", error.what()));
}

}  // namespace ballast
