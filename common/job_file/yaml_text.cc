#include "common/job_file/yaml_text.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"

namespace ballast {
namespace {

constexpr std::string_view kNoBreakSpace = "\u00a0";

// JSON escapes an emoji as two halves, which YAML has no way to read. `json` is valid.
std::string JoinSurrogates(std::string_view json) {
  std::string joined;
  while (!json.empty()) {
    const std::string start = absl::AsciiStrToLower(json.substr(0, 4));
    const bool is_pair = start >= "\\ud8" && start <= "\\udb";
    const size_t escape_size = is_pair ? 12 : 2;
    const std::string_view piece = json.substr(0, json.front() == '\\' ? escape_size : 1);
    joined +=
        is_pair ? nlohmann::json::parse(absl::StrCat("\"", piece, "\"")).get<std::string>() : piece;
    json.remove_prefix(piece.size());
  }
  return joined;
}

// What is wrong with a line that is not blank, or nothing.
std::string_view Slip(std::string_view line) {
  const std::string_view content = absl::StripLeadingAsciiWhitespace(line);
  if (line.find('\t') < line.size() - content.size()) {
    return "YAML is indented with spaces, and this line has a tab.";
  }
  if (content.starts_with("```"))
    return "this is a Markdown fence. Delete it, and the closing one.";
  const std::string_view after_key =
      content.substr(std::min(content.find(':'), content.size() - 1) + 1);
  if (content.starts_with(kNoBreakSpace) ||
      (content.front() != '#' && after_key.starts_with(kNoBreakSpace))) {
    return "this line has a no-break space, as text from a web page may. Type a plain one.";
  }
  return "";
}

}  // namespace

absl::StatusOr<std::string> CleanYamlText(const std::string& text, const std::string& name) {
  const std::string unix_text = absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
  if (nlohmann::json::accept(unix_text)) {
    // In valid JSON a tab can only be white space.
    return JoinSurrogates(absl::StrReplaceAll(unix_text, {{"\t", " "}}));
  }
  std::vector<std::string_view> lines = absl::StrSplit(unix_text, '\n');
  for (int number = 1; std::string_view& line : lines) {
    if (absl::StripAsciiWhitespace(line).empty()) {
      line = "";
    } else if (const std::string_view slip = Slip(line); !slip.empty()) {
      return Invalid(name, ":", number, ": ", slip);
    }
    ++number;
  }
  return absl::StrJoin(lines, "\n");
}

}  // namespace ballast
