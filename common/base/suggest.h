#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace ballast {

// "Did you mean X?" if `word` is close to one of `choices`, else a list of them.
std::string Suggest(std::string_view word, const std::vector<std::string>& choices);

}  // namespace ballast
