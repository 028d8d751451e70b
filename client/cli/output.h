// Text for people.
#pragma once

#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ballast/v1/records.pb.h"

namespace ballast {

// Writes a line and flushes it. Control characters in users' text cannot steer
// the terminal: but for line breaks and tabs, they come out escaped.
void WriteLine(std::FILE* stream, std::string_view text);

template <typename... Parts>
void Print(const Parts&... parts) {
  WriteLine(stdout, absl::StrCat(parts...));
}

// In the local time zone, to the second.
std::string FormatTime(const google::protobuf::Timestamp& time);
// "1,234,567".
std::string Grouped(int64_t number);
// Its step, and its total if that is known; "-" for a command that reports neither.
std::string StepsOf(const v1::Job& job, std::string_view separator);

// The text, with its targets in «».
std::string Marked(const google::protobuf::RepeatedPtrField<v1::SamplePiece>& pieces);
// With `indent` before each line but the first.
std::string Hanging(const std::string& text, std::string_view indent);
// As "a=1, b=2", in the order of the names.
std::string Pairs(const google::protobuf::Map<std::string, std::string>& values);
// Quoted where it must be, and never a formula to a spreadsheet.
std::string CsvCell(const std::string& text);

// Columns as wide as their widest cell so far. Rows print in batches, so a long
// list needs no memory.
class Table {
 public:
  explicit Table(std::vector<std::string> heading) : widths_(heading.size(), 0) {
    Add(std::move(heading));
  }

  void Add(std::vector<std::string> cells);
  void Flush();

 private:
  std::vector<size_t> widths_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace ballast
