#include "worker/trainer/model/settings.h"

#include <algorithm>

namespace ballast {

using nlohmann::json;

absl::StatusOr<Settings> Settings::Parse(const std::string& text) {
  // Copying and printing JSON recurse, so depth is bounded while it is read.
  constexpr int kMaxDepth = 32;
  bool too_deep = false;
  Settings settings;
  try {
    settings.values_ = json::parse(text, [&](int depth, json::parse_event_t, json&) {
      too_deep = too_deep || depth > kMaxDepth;
      return !too_deep;
    });
  } catch (const json::exception& error) {
    const std::string_view what = error.what();
    return Invalid("not valid JSON:", what.substr(what.find(']') + 1));
  }
  if (too_deep) return Invalid("nested more than ", kMaxDepth, " deep.");
  if (!settings.values_.is_object()) return Invalid("not a JSON object.");
  return settings;
}

Settings Settings::Child(const std::string& key) const {
  Settings child;
  child.prefix_ = absl::StrCat(prefix_, key, ".");
  child.status_ = status_;
  if (Raw(key).is_object()) {
    child.values_ = Raw(key);
  } else if (Has(key)) {
    Refuse(key, "it must be an object.");
  }
  return child;
}

bool Settings::IsOn(const std::string& key) const { return !Raw(key).empty() && Raw(key) != false; }

const json& Settings::Raw(const std::string& key) const {
  static const json kNull;
  const auto found = values_.find(key);
  return found == values_.end() ? kNull : *found;
}

int64_t Settings::Integer(const std::string& key, int64_t least, int64_t most,
                          std::optional<int64_t> fallback) const {
  const json& value = Raw(key);
  if (value.is_null() && fallback) return *fallback;
  if (value.is_number() && value.get<double>() >= static_cast<double>(least) &&
      value.get<double>() <= static_cast<double>(most) && value == value.get<int64_t>()) {
    return value.get<int64_t>();
  }
  Refuse(key, absl::StrCat("it must be a whole number from ", least, " to ", most, "."));
  return least;
}

double Settings::Positive(const std::string& key, std::optional<double> fallback) const {
  const json& value = Raw(key);
  if (value.is_null() && fallback) return *fallback;
  if (value.is_number() && value > 0) return value;
  Refuse(key, "it must be a number above 0.");
  return 1;
}

double Settings::Share(const std::string& key, double fallback) const {
  const json& value = Raw(key);
  if (value.is_number() && value >= 0 && value < 1) return value;
  if (!value.is_null()) Refuse(key, "it must be at least 0 and below 1.");
  return fallback;
}

bool Settings::Flag(const std::string& key, bool fallback) const {
  if (Raw(key).is_boolean()) return Raw(key);
  if (Has(key)) Refuse(key, "it must be true or false.");
  return fallback;
}

std::string Settings::Text(const std::string& key, const std::string& fallback) const {
  if (Raw(key).is_string()) return Raw(key);
  if (Has(key)) Refuse(key, "it must be text.");
  return fallback;
}

std::vector<std::string> Settings::Texts(const std::string& key) const {
  const json& list = Raw(key);
  if (list.is_array() && std::ranges::all_of(list, &json::is_string)) return list;
  if (Has(key)) Refuse(key, "it must be a list of names.");
  return {};
}

void Settings::Refuse(const std::string& key, std::string_view why) const {
  constexpr size_t kShownBytes = 120;
  const std::string shown = Has(key) ? Raw(key).dump(-1, ' ', true) : "missing";
  status_->Update(Invalid(prefix_, key, " is ", shown.substr(0, kShownBytes), "; ", why));
}

}  // namespace ballast
