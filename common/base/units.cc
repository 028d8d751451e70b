#include "common/base/units.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/status.h"

namespace ballast {

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  // Kubernetes' Mi and Gi too. A bare M or G means different things to different tools.
  static const std::map<std::string, double> kUnits = {
      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},     {"tb", 1e12},
      {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}, {"ki", 0x1p10},
      {"mi", 0x1p20},  {"gi", 0x1p30},  {"ti", 0x1p40}};
  const size_t split = std::min(text.find_first_not_of("0123456789. "), text.size());
  const auto unit = kUnits.find(absl::AsciiStrToLower(text.substr(split)));
  double number = 0;
  if (unit != kUnits.end() && absl::SimpleAtod(text.substr(0, split), &number)) {
    const double bytes = number * unit->second;
    if (bytes >= 1 && bytes < 0x1p62) return static_cast<int64_t>(bytes);
  }
  return Invalid("\"", text, "\" is not a size such as 512MiB or 40GB.");
}

absl::StatusOr<absl::Duration> ParseSpan(std::string_view text) {
  absl::Duration duration;
  if (absl::ParseDuration(absl::StrReplaceAll(text, {{" ", ""}, {"min", "m"}}), &duration) &&
      duration > absl::ZeroDuration() && duration < absl::InfiniteDuration()) {
    return duration;
  }
  return Invalid("\"", text, "\" is not a duration such as 90s, 10m or 1h30m.");
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kNames = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kNames.size(); ++unit) size /= 1024;
  return absl::StrFormat("%.1f %s", size, kNames[unit]);
}

std::string FormatSpan(absl::Duration duration) {
  const int64_t seconds = absl::ToInt64Seconds(duration);
  if (seconds < 10) return absl::StrFormat("%.1fs", absl::ToDoubleSeconds(duration));
  if (seconds < 60) return absl::StrCat(seconds, "s");
  if (seconds < 3600) return absl::StrFormat("%dm%02ds", seconds / 60, seconds % 60);
  return absl::StrFormat("%dh%02dm", seconds / 3600, seconds / 60 % 60);
}

std::string Count(int64_t count, std::string_view noun) {
  if (count == 1) return absl::StrCat("1 ", noun);
  return absl::StrCat(count, " ", noun, noun.ends_with("ch") ? "es" : "s");
}

absl::Time SteadyNow() {
  return absl::UnixEpoch() + absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

google::protobuf::Timestamp ToProto(absl::Time time) {
  const timespec parts = absl::ToTimespec(time);
  google::protobuf::Timestamp proto;
  proto.set_seconds(parts.tv_sec);
  proto.set_nanos(static_cast<int32_t>(parts.tv_nsec));
  return proto;
}

absl::Time FromProto(const google::protobuf::Timestamp& time) {
  return absl::FromUnixSeconds(time.seconds()) + absl::Nanoseconds(time.nanos());
}

}  // namespace ballast
