#include "client/cli/since.h"

#include "absl/strings/numbers.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/units.h"

namespace ballast {

absl::StatusOr<google::protobuf::Timestamp> ParseSince(const std::string& text) {
  absl::StatusOr<absl::Duration> span = ParseSpan(text);
  if (double days = 0;
      text.ends_with('d') && absl::SimpleAtod(text.substr(0, text.size() - 1), &days) && days > 0) {
    span = days * absl::Hours(24);
  }
  if (span.ok()) return ToProto(std::max(absl::UnixEpoch(), absl::Now() - *span));
  for (const char* format : {"%Y-%m-%d%ET%H:%M:%E*S%Ez", "%Y-%m-%d%ET%H:%M:%S", "%Y-%m-%d %H:%M:%S",
                             "%Y-%m-%d%ET%H:%M", "%Y-%m-%d %H:%M", "%Y-%m-%d"}) {
    absl::Time time;
    if (absl::ParseTime(format, text, absl::LocalTimeZone(), &time, nullptr) &&
        time >= absl::UnixEpoch() && time < absl::InfiniteFuture()) {
      return ToProto(time);
    }
  }
  return Invalid(
      "--since is \"", text,
      "\"; it must be a span such as 7d or 12h, or a date such as 2026-01-31 or 2026-01-31T09:00.");
}

}  // namespace ballast
