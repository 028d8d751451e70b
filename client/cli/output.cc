#include "client/cli/output.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/units.h"
#include "common/job/abilities.h"

namespace ballast {
namespace {

// Characters, not bytes.
size_t Width(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

void WriteLine(std::FILE* stream, std::string_view text) {
  std::string line;
  for (const char byte : text) {
    if (absl::ascii_iscntrl(byte) && byte != '\n' && byte != '\t') {
      absl::StrAppendFormat(&line, "\\u%04x", byte);
    } else {
      line += byte;
    }
  }
  line += '\n';
  std::fwrite(line.data(), 1, line.size(), stream);
  std::fflush(stream);
}

std::string FormatTime(const google::protobuf::Timestamp& time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S", FromProto(time), absl::LocalTimeZone());
}

std::string Grouped(int64_t number) {
  std::string digits = absl::StrCat(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  return digits;
}

std::string StepsOf(const v1::Job& job, std::string_view separator) {
  if (!HasSteps(job)) return "-";
  if (!AbilitiesOf(job.spec()).has_fixed_inputs && job.total_steps() == 0)
    return absl::StrCat(job.step());
  return absl::StrCat(job.step(), separator, job.total_steps());
}

void Table::Add(std::vector<std::string> cells) {
  for (size_t column = 0; column < cells.size(); ++column) {
    absl::StrReplaceAll({{"\n", " "}}, &cells[column]);
    widths_[column] = std::max(widths_[column], Width(cells[column]));
  }
  rows_.push_back(std::move(cells));
}

void Table::Flush() {
  for (const std::vector<std::string>& row : std::exchange(rows_, {})) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      line += row[column] + std::string(widths_[column] - Width(row[column]) + 2, ' ');
    }
    Print(absl::StripTrailingAsciiWhitespace(line));
  }
}

}  // namespace ballast
