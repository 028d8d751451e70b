#include "client/cli/output.h"

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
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

std::string Marked(const google::protobuf::RepeatedPtrField<v1::SamplePiece>& pieces) {
  std::string text;
  for (const v1::SamplePiece& piece : pieces) {
    absl::StrAppend(&text, piece.target() ? "«" : "", piece.text(), piece.target() ? "»" : "");
  }
  return text;
}

std::string Hanging(const std::string& text, std::string_view indent) {
  return absl::StrReplaceAll(text, {{"\n", absl::StrCat("\n", indent)}});
}

std::string Pairs(const google::protobuf::Map<std::string, std::string>& values) {
  return absl::StrJoin(std::map(values.begin(), values.end()), ", ", absl::PairFormatter("="));
}

std::string CsvCell(const std::string& text) {
  double number = 0;
  const bool is_formula = text.find_first_of("=+-@\t\r") == 0 && !absl::SimpleAtod(text, &number);
  if (!is_formula && text.find_first_of(",\"\r\n") == std::string::npos) return text;
  return absl::StrCat(is_formula ? "\"'" : "\"", absl::StrReplaceAll(text, {{"\"", "\"\""}}), "\"");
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
