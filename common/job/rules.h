// Collects what is wrong with a spec. Each message begins with the path of its field.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/base/status.h"
#include "common/base/suggest.h"

namespace ballast {

class Rules {
 public:
  template <typename... Parts>
  void Require(bool holds, const Parts&... message) {
    if (!holds) Add(absl::StrCat(message...));
  }
  void AtLeast(std::string_view field, double value, double least) {
    Require(value >= least && std::isfinite(value), field, " is ", value, "; it must be at least ",
            least, ".");
  }
  void Between(std::string_view field, double value, double least, double most) {
    Require(value >= least && value <= most, field, " is ", value, "; it must be from ", least,
            " to ", most, ".");
  }
  void Positive(std::string_view field, double value) {
    Require(value > 0 && std::isfinite(value), field, " is ", value, "; it must be above 0.");
  }
  void Share(std::string_view field, double value) {
    Require(value >= 0 && value < 1, field, " is ", value, "; it must be at least 0 and below 1.");
  }
  void OneOf(std::string_view field, const std::string& value,
             const std::vector<std::string>& choices) {
    if (std::ranges::find(choices, value) != choices.end()) return;
    Require(false, field, " cannot be \"", value, "\". ", Suggest(value, choices));
  }
  void Parses(std::string_view field, const absl::Status& parsed) {
    Require(parsed.ok(), field, ": ", parsed.message());
  }
  void Absolute(std::string_view field, const std::string& path) {
    Require(path.starts_with('/'), field, " is \"", path, "\"; it must be an absolute path.");
  }
  void Address(std::string_view field, const std::string& path) {
    if (!path.starts_with("s3://")) Absolute(field, path);
  }

  // A line for each rule that is broken.
  absl::Status status() const {
    return broken_.empty() ? absl::OkStatus() : Invalid(absl::StrJoin(broken_, "\n"));
  }

 private:
  void Add(std::string message) {
    constexpr size_t kMostShown = 20;
    // One for each field, since its later rules follow from the first.
    const auto field_of = [](std::string_view text) {
      return text.substr(0, text.find_first_of(" :"));
    };
    if (broken_.size() < kMostShown &&
        std::ranges::count(broken_, field_of(message), field_of) == 0) {
      broken_.push_back(std::move(message));
    }
  }

  std::vector<std::string> broken_;
};

}  // namespace ballast
